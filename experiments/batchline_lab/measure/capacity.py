"""The highest request rate that meets the limits."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

from pydantic import Field

from batchline_lab.measure.metrics import Metrics
from batchline_lab.measure.replay import Run
from batchline_lab.section import Positive, Section

# The search stays within these multiples of the throughput with every request sent at once.
LOWEST = 1 / 64
HIGHEST = 4


class Capacity(Section):
    """The `capacity` settings."""

    search: bool = False
    max_queue_s: Positive = 2.0
    tolerance: Annotated[float, Field(ge=0.001, le=1)] = 0.03


class Trial(NamedTuple):
    run: Run
    metrics: Metrics


def search_capacity(run_at: Callable[[float], Trial], settings: Capacity) -> Trial:
    """The trial at capacity. If no rate meets the limits, the slowest one, with a capacity of 0."""
    saturation = run_at(math.inf).metrics["request_throughput"]
    met = 0.0
    missed = math.inf
    rate = saturation
    best = None
    while missed > met * (1 + settings.tolerance) and LOWEST <= rate / saturation <= HIGHEST:
        trial = run_at(rate)
        # A limit on token gaps alone holds under any overload, so the queue is bounded too.
        if trial.metrics["median_queue_ms"] > 1000 * settings.max_queue_s:
            trial.metrics["meets_slo"] = False
        if trial.metrics["meets_slo"]:
            met = rate
            best = trial
        else:
            missed = rate
        rate = _next_rate(met, missed)
    chosen = best or trial
    chosen.metrics["capacity_rps"] = met
    chosen.metrics["saturation_rps"] = saturation
    return chosen


def _next_rate(met: float, missed: float) -> float:
    if missed == math.inf:
        return 2 * met
    if met == 0:
        return missed / 2
    return math.sqrt(met * missed)
