"""An executor with no model: it writes tokens into the assigned blocks and reads them back from there."""

import zlib

from batchline import SamplingParams
from batchline.clock import VirtualClock
from batchline.engine import Engine, Executed
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 5


def expected_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeExecutor:
    def __init__(self, block_size, clock, step_s):
        self.block_size, self.clock, self.step_s = block_size, clock, step_s
        self.slots = {}

    def run(self, plan):
        written, tokens = {}, []
        for span in plan.spans:
            assert span.length > 0
            real_end = span.start + span.length - span.filler
            for position in range(span.start, span.start + span.length):
                assert self.slot(span, position) not in written, "two writers"
                # Like a key, an entry depends on everything before it.
                entry = (
                    tuple(span.request.tokens(0, position + 1)) if position < real_end else "filler"
                )
                written[self.slot(span, position)] = entry
        for span in plan.spans:
            real_end = span.start + span.length - span.filler
            if real_end > span.start:  # what was cached must exist before this step's writes
                context = [self.slots[self.slot(span, p)] for p in range(span.start)]
                assert not any(self.slot(span, p) in written for p in range(span.start)), (
                    "a cached slot was overwritten"
                )
                context += [written[self.slot(span, p)] for p in range(span.start, real_end)]
                assert all(entry == context[-1][: index + 1] for index, entry in enumerate(context))
                tokens += [next_token(context[-1])] * span.samples
        self.slots |= written
        self.clock.wait_until(self.clock.now() + self.step_s)
        return Executed(tokens)

    def slot(self, span, position):
        return span.blocks[position // self.block_size], position % self.block_size


def fake_engine(num_blocks=64, max_model_len=10_000, step_s=1.0, **settings):
    config, clock = SchedulerConfig(**{"block_size": 4} | settings), VirtualClock()
    return Engine(
        make_scheduler(config, num_blocks, max_model_len),
        FakeExecutor(config.block_size, clock, step_s),
        clock,
    )


def submit(engine, prompt, max_tokens):
    prompt = [7] * prompt if isinstance(prompt, int) else prompt
    request = Request(0, prompt, SamplingParams(max_tokens=max_tokens), engine.clock.now())
    engine.scheduler.add(request)
    return request


def drain(engine, most_steps=5000):
    steps = []
    while engine.scheduler.running or engine.scheduler.waiting:
        assert len(steps) < most_steps, "it does not end"
        if step := engine.step():
            steps.append(step)
        else:
            wake = engine.scheduler.admission_time(False)
            assert engine.clock.now() < wake < float("inf"), "it is stuck"
            engine.clock.wait_until(wake)
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks, "a block leaked"
    return steps
