"""Engines on the fake executor, and short ways to drive them."""

from itertools import count

from batchline import SamplingParams
from batchline.engine import Engine, VirtualClock
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.verification.fake_executor import FakeExecutor, expected_output, next_token

__all__ = ["FakeExecutor", "expected_output", "next_token"]


class FakeEngine(Engine):
    def __init__(
        self, scheduler, step_s=1.0, executor_type=FakeExecutor, overlap=False, windows=(None,)
    ):
        clock = VirtualClock()
        executor = executor_type(scheduler.config.block_size, clock, step_s, windows)
        super().__init__(scheduler, executor, clock, overlap=overlap)
        self.ids = count()


def fake_engine(
    num_blocks=64,
    max_model_len=10_000,
    step_s=1.0,
    block_size=4,
    overlap=False,
    windows=(None,),
    **settings,
):
    config = SchedulerConfig(block_size=block_size, **settings)
    scheduler = make_scheduler(config, num_blocks, max_model_len, windows)
    return FakeEngine(scheduler, step_s, overlap=overlap, windows=windows)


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


def drain(engine, max_turns=5000):
    steps = []
    for _ in range(max_turns):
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
