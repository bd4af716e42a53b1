"""Tells whether other processes took cores that a real run needed.

A step waits for its slowest thread, so losing part of one core can slow it many times over.
"""

import os
import time
from collections.abc import Collection
from typing import NamedTuple, Self

import psutil

ALLOW_BUSY = "BATCHLINE_ALLOW_BUSY"
# Allowances, not measurements: for a quiet machine's daemons, and for the system's coarse ticks.
MAX_CORES_LOST = 0.2
MAX_SECONDS_LOST = 1.0


class CoreUsage(NamedTuple):
    """A reading of the cores that this process may use. Only two readings' difference matters."""

    cores: int
    wall_s: float
    others_s: float  # CPU time of other processes

    @classmethod
    def now(cls, usable: Collection[int]) -> Self:
        busy_s = sum(
            times.user + times.nice + times.system
            for core, times in enumerate(psutil.cpu_times(percpu=True))
            if core in usable
        )
        return cls(len(usable), time.monotonic(), busy_s - time.process_time())


def was_busy(before: CoreUsage, after: CoreUsage, threads: int) -> bool:
    """Return whether others used more than the cores that this process's threads leave spare."""
    if os.environ.get(ALLOW_BUSY) == "1":
        return False
    wall_s = after.wall_s - before.wall_s
    spare_s = max(0, after.cores - threads) * wall_s
    lost_s = after.others_s - before.others_s - spare_s
    return lost_s > max(MAX_SECONDS_LOST, MAX_CORES_LOST * wall_s)
