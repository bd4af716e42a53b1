"""Loads a policy and calls its hooks. A hook that fails is named, and changes nothing."""

import importlib
import math
import operator
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from batchline.checks import SettingError
from batchline.scheduling.adaptive import Adaptive
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.policies import (
    Dynamic,
    FinishedStep,
    Policy,
    Queue,
    RequestView,
    State,
    Static,
)
from batchline.scheduling.request import Request, WaitingQueue
from batchline.scheduling.tenant_queue import TenantQueue

BUILT_IN = {"continuous": Policy, "dynamic": Dynamic, "static": Static, "adaptive": Adaptive}
Result = TypeVar("Result")


def policy_of(config: SchedulerConfig) -> type[Policy]:
    policy = subclass_of(Policy, BUILT_IN, setting="policy", value=config.policy)
    if policy.whole_batches and config.max_lookahead:
        raise SettingError(
            f"speculation does not work with policy={config.policy}, whose rows move in lockstep"
        )
    return policy


def subclass_of(
    base: type[Result], built_in: Mapping[str, type], setting: str, value: object
) -> type[Result]:
    """Return the class that a built-in name, `module.Class` or `file.py:Class` stands for."""
    kind = value
    if isinstance(value, str):
        kind = import_class(setting, value) if "." in value else built_in.get(value)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise SettingError(
            f"{setting} must be one of {', '.join(built_in)}, or name a {base.__name__} subclass "
            f"as module.Class or file.py:Class; got {value!r}"
        )
    return kind


def import_class(setting: str, value: str) -> object:
    """Return what a setting names as `module.Class` or `file.py:Class`."""
    source, _, name = value.rpartition(":" if ":" in value else ".")
    try:
        if source.endswith(".py"):
            return runpy.run_path(os.path.expanduser(source))[name]
        return vars(importlib.import_module(source))[name]
    except Exception as error:
        raise SettingError(f"{setting}={value} could not be loaded: {error!r}") from error


class Hooks:
    def __init__(self, kind: type[Policy], config: SchedulerConfig) -> None:
        self._name = kind.__name__
        self._max_tokens = config.chunk_size or sys.maxsize
        self._last_priority: Any = None
        self.policy = self._call("__init__", kind, config)
        # A hook that is not overridden is not called, so that nothing is gathered for it.
        self.sets_budget = self._overrides("token_budget")
        self.picks_victim = self._overrides("victim")
        self.reorders = self._overrides("current_priority")
        self.observes = self._overrides("observe")

    def new_queue(self, view: Callable[[Request], RequestView]) -> WaitingQueue:
        """Return an empty queue, which is split by tenant if the policy chooses among tenants."""

        def choose(heads: Sequence[Request]) -> Request:
            views = tuple(map(view, heads))
            return heads[self._pick("next_request", views, wanted="one of `heads`")]

        return TenantQueue(choose) if self._overrides("next_request") else WaitingQueue()

    def admitted(self, request: RequestView) -> None:
        self._call("admitted", self.policy.admitted, request)

    def token_budget(self, state: State) -> int:
        budget = self._call("token_budget", self.policy.token_budget, state)
        if isinstance(budget, bool) or not hasattr(budget, "__index__") or budget < 1:
            raise self._nonsense("token_budget", budget, "an integer from 1")
        return min(operator.index(budget), self._max_tokens)

    def victim(self, running: Sequence[RequestView]) -> int:
        """Return the index in `running` of the request to preempt."""
        return self._pick("victim", running, wanted="one of `running`")

    def priority(self, request: Request) -> float:
        """Return a number, or any value that can be compared with the last, such as a tuple."""
        if self.reorders:
            return request.arrival  # until the next step asks
        priority = self._call("priority", self.policy.priority, request)
        other = priority if self._last_priority is None else self._last_priority
        try:
            is_ordered = bool(priority <= other or priority > other)  # NaN is neither
        except (TypeError, ValueError):
            is_ordered = False
        if not is_ordered:
            raise self._nonsense("priority", priority, "a number")
        self._last_priority = priority
        return priority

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

    def _pick(self, hook: str, requests: Sequence[RequestView], wanted: str) -> int:
        chosen = self._call(hook, getattr(self.policy, hook), requests)
        if not isinstance(chosen, RequestView) or chosen not in requests:
            raise self._nonsense(hook, chosen, wanted)
        return requests.index(chosen)

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self.policy, hook), "__func__", None) is not getattr(Policy, hook)

    def _call(self, hook: str, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return function(*arguments)
        except Exception as error:
            cause = error if isinstance(error, SettingError) else f"raised {error!r}"
            raise SettingError(f"the policy's {self._name}.{hook}: {cause}") from error

    def _nonsense(self, hook: str, value: object, wanted: str) -> SettingError:
        return SettingError(
            f"the policy's {self._name}.{hook}: must return {wanted}, but returned {value!r:.100}"
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not math.isnan(value)
