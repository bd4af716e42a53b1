"""One step is three moves: plan, run, commit. The executor is a real model or a cost model."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from batchline.clock import Clock
from batchline.scheduling.plan import Plan
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler


class Executed(NamedTuple):
    tokens: Sequence[int]  # one for each span that samples, in the plan's order
    peak_activation_bytes: float = math.nan


class Executor(Protocol):
    def run(self, plan: Plan) -> Executed: ...


class Step(NamedTuple):
    plan: Plan
    updated: list[Request]  # those with newly released tokens or a finish reason
    start: float
    scheduler_s: float
    model_s: float
    peak_activation_bytes: float


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        clock: Clock,
        label: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.scheduler, self.executor, self.clock, self._label = scheduler, executor, clock, label

    def step(self, more_arrivals: bool = False) -> Step | None:
        """None when nothing can run before an arrival or `scheduler.admission_time`."""
        start = self.clock.now()
        with self._label("batchline.plan"):
            plan = self.scheduler.plan(start, more_arrivals)
        if not plan.spans:
            return None
        planned = self.clock.now()
        with self._label("batchline.run"):
            executed = self.executor.run(plan)
        ran = self.clock.now()
        with self._label("batchline.commit"):
            updated = self.scheduler.commit(plan, executed.tokens, ran)
        scheduler_s = planned - start + self.clock.now() - ran
        return Step(
            plan, updated, start, scheduler_s, ran - planned, executed.peak_activation_bytes
        )
