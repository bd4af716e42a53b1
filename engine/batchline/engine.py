"""One step is three moves: plan, run, commit. The executor is a real model or a cost model."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from batchline.checks import SettingError
from batchline.clock import Clock
from batchline.scheduling.plan import Plan, SpanResult
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler


class Executed(NamedTuple):
    results: Sequence[SpanResult]  # one for each span
    peak_activation_bytes: float = math.nan


class Submission(Protocol):
    def result(self) -> Executed:
        """Waits for the step to end."""


class Executor(Protocol):
    def submit(self, plan: Plan) -> Submission:
        """Starts the step, and need not wait for it. Steps run in the order of submission."""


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
        self.scheduler = scheduler
        self.executor = executor
        self.clock = clock
        self._label = label

    def step(self, more_arrivals: bool = False) -> Step | None:
        """None when there is nothing to run yet."""
        try:
            return self._step(more_arrivals)
        except BaseException:  # Ctrl-C too: the engine stays usable
            self.scheduler.cancel_plans()
            raise

    def seconds_until_work(self, more_arrivals: bool) -> float:
        """Infinite if only an arrival can end the wait."""
        return max(0.0, self.scheduler.next_work_time(more_arrivals) - self.clock.now())

    def wait_for_work(self, next_arrival: float = math.inf) -> None:
        """Returns when there is work, or at `next_arrival` if that is sooner."""
        more_arrivals = next_arrival < math.inf
        moment = min(next_arrival, self.scheduler.next_work_time(more_arrivals))
        if moment == math.inf:
            policy = self.scheduler.config.policy
            raise SettingError(f"policy={policy} will never admit the requests that are left")
        self.clock.wait_until(moment)

    def _step(self, more_arrivals: bool) -> Step | None:
        start = self.clock.now()
        with self._label("batchline.plan"):
            plan = self.scheduler.plan(start, more_arrivals)
        if not plan.spans:
            return None
        planned = self.clock.now()
        with self._label("batchline.run"):
            executed = self.executor.submit(plan).result()
        ran = self.clock.now()
        with self._label("batchline.commit"):
            updated = self.scheduler.commit(plan, executed.results, ran)
        return Step(
            plan=plan,
            updated=updated,
            start=start,
            scheduler_s=planned - start + self.clock.now() - ran,
            model_s=ran - planned,
            peak_activation_bytes=executed.peak_activation_bytes,
        )
