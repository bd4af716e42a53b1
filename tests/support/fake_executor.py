"""An executor with no model: it writes into the blocks that it is given, and reads back from there.

Like a key, each entry depends on everything before it: it is the whole context up to its token. So
a wrong block, slot or order of steps gives a wrong token, or fails an assertion here.
"""

import pickle
import zlib
from dataclasses import dataclass
from itertools import count

from batchline import SamplingParams
from batchline.clock import VirtualClock
from batchline.engine import Engine, Executed
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.plan import UNKNOWN, SpanResult


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 5


def expected_output(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@dataclass
class FakeStep:
    results: list
    end: float
    clock: VirtualClock

    def result(self):
        self.clock.wait_until(self.end)
        return Executed(self.results)


class FakeExecutor:
    def __init__(self, block_size, clock, step_s):
        self.block_size = block_size
        self.clock = clock
        self.step_s = step_s
        self.cache = {}  # by (block, offset)
        self.last_sampled = {}  # in the last plan, by request id
        self.busy_until = 0.0

    def submit(self, plan):
        plan = pickle.loads(pickle.dumps(plan))  # as another rank would get it
        written = [self.slot(span, at) for span in plan.spans for at in range(span.start, span.end)]
        read = {self.slot(span, at) for span in plan.spans for at in range(span.start)}
        assert len(set(written)) == len(written), "two writers"
        assert not read.intersection(written), "a cached slot was overwritten"
        results = [self.run(span) for span in plan.spans]
        self.last_sampled = {
            span.request_id: result.tokens[0]
            for span, result in zip(plan.spans, results, strict=True)
            if result.tokens
        }
        self.busy_until = max(self.busy_until, self.clock.now()) + self.step_s
        return FakeStep(results, self.busy_until, self.clock)

    def run(self, span):
        assert span.tokens
        assert list(span.positions) == list(range(span.start, span.end))
        context = self.read_context(span) if span.useful + span.recomputed else ("not its own",)
        sampled = []
        for index, token in enumerate(span.tokens):
            token = self.last_sampled[span.request_id] if token == UNKNOWN else token
            context += (token,)
            self.cache[self.slot(span, span.start + index)] = context
            sampled.append(next_token(context))
        return SpanResult() if span.sample_at is None else self.result_of(span, sampled)

    def result_of(self, span, sampled):
        """`sampled` has the successor of each of the span's tokens."""
        return SpanResult(tokens=(sampled[span.sample_at],))

    def read_context(self, span):
        entries = [self.cache[self.slot(span, at)] for at in range(span.start)]
        context = entries[-1] if entries else ()
        assert entries == [context[: at + 1] for at in range(len(context))]
        return context

    def slot(self, span, at):
        return span.blocks[at // self.block_size], at % self.block_size


class FakeEngine(Engine):
    def __init__(self, scheduler, step_s=1.0, executor_type=FakeExecutor, overlap=False):
        clock = VirtualClock()
        executor = executor_type(scheduler.config.block_size, clock, step_s)
        super().__init__(scheduler, executor, clock, overlap=overlap)
        self.ids = count()


def fake_engine(
    num_blocks=64, max_model_len=10_000, step_s=1.0, block_size=4, overlap=False, **settings
):
    config = SchedulerConfig(block_size=block_size, **settings)
    return FakeEngine(make_scheduler(config, num_blocks, max_model_len), step_s, overlap=overlap)


def submit(engine, prompt, max_tokens, stop_token=None):
    """`prompt` is tokens, or how many."""
    request = Request(
        id=next(engine.ids),
        prompt=[7] * prompt if isinstance(prompt, int) else prompt,
        params=SamplingParams(max_tokens=max_tokens),
        arrival=engine.clock.now(),
        stops_at=lambda token: token == stop_token,
    )
    engine.scheduler.add(request)
    return request


def drain(engine, most_turns=5000):
    steps = []
    for _ in range(most_turns):
        if not engine.has_work():
            assert engine.scheduler.pool.num_in_use == 0, "a block leaked"
            return steps
        if step := engine.step():
            steps.append(step)
        else:
            engine.wait_for_work()
    raise AssertionError("it does not end")


def members(step):
    return [span.request_id for span in step.plan.spans]


def lengths(step):
    return [len(span.tokens) for span in step.plan.spans]
