"""A policy decides the order and time of admission, each step's budget, and whom to preempt."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.request import Request
from batchline.scheduling.state import FinishedStep, RequestView, State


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

    def current_priority(self, request: RequestView, state: State) -> float:
        """Override this in place of `priority` to be asked again each step."""
        return request.arrival

    def token_budget(self, state: State) -> int:
        """The most tokens that this step may compute. `chunk_size` caps it."""
        return self.config.chunk_size or sys.maxsize

    def victim(self, running: Sequence[RequestView]) -> RequestView:
        """Whom to preempt when no block is free. `running` is oldest first."""
        return running[-1]

    def observe(self, step: FinishedStep) -> None:
        """Called when a step has run."""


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
