"""Calls a policy's hooks. One that raises or returns nonsense is named, and changes nothing."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

from batchline.checks import SettingError
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.policies import Policy, Queue
from batchline.scheduling.request import Request
from batchline.scheduling.state import FinishedStep, RequestView, State

Result = TypeVar("Result")


class PolicyError(SettingError):
    pass


class Hooks:
    def __init__(self, kind: type[Policy], config: SchedulerConfig) -> None:
        self._name = kind.__name__
        self._most_tokens = config.chunk_size or sys.maxsize
        self._last_priority: Any = None
        self.policy = self._call("__init__", kind, config)
        # A hook that is not overridden is not called, so that nothing is gathered for it.
        self.sets_budget = self._overrides("token_budget")
        self.picks_victim = self._overrides("victim")
        self.reorders = self._overrides("current_priority")
        self.observes = self._overrides("observe")

    def token_budget(self, state: State) -> int:
        budget = self._call("token_budget", self.policy.token_budget, state)
        if isinstance(budget, bool) or not hasattr(budget, "__index__") or budget < 1:
            raise self._nonsense("token_budget", budget, "an integer from 1")
        return min(operator.index(budget), self._most_tokens)

    def victim(self, running: Sequence[RequestView]) -> int:
        """Its place in `running`."""
        chosen = self._call("victim", self.policy.victim, running)
        if not isinstance(chosen, RequestView) or chosen not in running:
            raise self._nonsense("victim", chosen, "one of `running`")
        return running.index(chosen)

    def priority(self, request: Request) -> float:
        if self.reorders:
            return request.arrival  # until the next step asks
        return self._orderable("priority", self._call("priority", self.policy.priority, request))

    def current_priority(self, request: RequestView, state: State) -> float:
        priority = self._call("current_priority", self.policy.current_priority, request, state)
        if not _is_number(priority):
            raise self._nonsense("current_priority", priority, "a number")
        return priority

    def admission_time(self, queue: Queue) -> float:
        moment = self._call("admission_time", self.policy.admission_time, queue)
        if not _is_number(moment):
            raise self._nonsense("admission_time", moment, "a time")
        return moment

    def observe(self, step: FinishedStep) -> None:
        self._call("observe", self.policy.observe, step)

    def _orderable(self, hook: str, priority: float) -> float:
        """Tuples and the like serve too, if they can be compared with each other."""
        other = priority if self._last_priority is None else self._last_priority
        try:
            is_ordered = bool(priority <= other or priority > other)  # NaN is neither
        except (TypeError, ValueError):
            is_ordered = False
        if not is_ordered:
            raise self._nonsense(hook, priority, "a number")
        self._last_priority = priority
        return priority

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self.policy, hook), "__func__", None) is not getattr(Policy, hook)

    def _call(self, hook: str, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return function(*arguments)
        except Exception as error:
            cause = error if isinstance(error, SettingError) else f"raised {error!r}"
            raise PolicyError(f"the policy's {self._name}.{hook}: {cause}") from error

    def _nonsense(self, hook: str, value: object, wanted: str) -> PolicyError:
        return PolicyError(
            f"the policy's {self._name}.{hook}: must return {wanted}, but returned {value!r:.100}"
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not math.isnan(value)
