"""A policy says in which order requests are admitted, when, and whether as whole batches."""

import importlib
import math
import runpy
from typing import NamedTuple

from batchline.checks import SettingError
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.request import Request


class Queue(NamedTuple):
    first: Request
    waiting: int
    running: int
    more_arrivals: bool  # False at the end of the input, or when every client awaits an answer


class Policy:
    """Continuous batching, first come first served. Subclass it and override what differs."""

    whole_batches = False  # admit only when nothing runs, and run until the longest request ends

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config

    def priority(self, request: Request) -> float:
        """Lower goes first. Asked once, when the request joins the queue."""
        return request.arrival

    def admission_time(self, queue: Queue) -> float:
        """When admission may begin, if the queue stays as it is."""
        return -math.inf


class Static(Policy):
    whole_batches = True

    def admission_time(self, queue: Queue) -> float:
        if queue.waiting >= self.config.slots or not queue.more_arrivals:
            return -math.inf
        return math.inf


class Dynamic(Policy):
    whole_batches = True

    def admission_time(self, queue: Queue) -> float:
        if queue.waiting >= self.config.slots:
            return -math.inf
        return queue.first.arrival + self.config.batch_timeout_ms / 1000


BUILT_IN = {"continuous": Policy, "dynamic": Dynamic, "static": Static}


def load_policy(policy: str | type) -> type[Policy]:
    """A built-in name, `package.module.Class`, `path/to/file.py:Class`, or the class itself."""
    found: object = policy
    if isinstance(policy, str):
        found = _import(policy) if "." in policy else BUILT_IN.get(policy)
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise SettingError(
            f"policy must be one of {', '.join(BUILT_IN)}, or name a Policy subclass as "
            f"module.Class or file.py:Class; got {policy!r}"
        )
    return found


def _import(policy: str) -> object:
    source, _, name = policy.rpartition(":" if ":" in policy else ".")
    try:
        if source.endswith(".py"):
            return runpy.run_path(source)[name]
        return vars(importlib.import_module(source))[name]
    except Exception as error:
        raise SettingError(f"policy={policy} could not be loaded: {error!r}") from error
