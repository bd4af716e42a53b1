"""The highest request rate that meets the limits."""

import math
from collections.abc import Callable

from batchline_lab.measure.metrics import Metrics
from batchline_lab.measure.replay import Run
from batchline_lab.sweep.settings import Capacity

# The search stays within these multiples of the throughput with every request sent at once.
LOWEST, HIGHEST = 1 / 64, 4


def search_capacity(
    run_at: Callable[[float], tuple[Run, Metrics]], settings: Capacity
) -> tuple[Run, Metrics]:
    """Returns the run at capacity; if no rate meets the limits, the slowest tried, with a capacity of 0.

    A rate must also keep the median queueing delay bounded: a limit on token gaps alone holds under any overload.
    """
    saturation = run_at(math.inf)[1]["request_throughput"]
    met, missed, rate, best = 0.0, math.inf, saturation, None
    while missed > met * (1 + settings.tolerance) and LOWEST <= rate / saturation <= HIGHEST:
        run, metrics = run_at(rate)
        metrics["meets_slo"] &= metrics["median_queue_ms"] <= 1000 * settings.max_queue_s
        if metrics["meets_slo"]:
            met, best = rate, (run, metrics)
        else:
            missed = rate
        rate = (
            2 * met if missed == math.inf else missed / 2 if met == 0 else math.sqrt(met * missed)
        )
    run, metrics = best or (run, metrics)
    return run, metrics | {"capacity_rps": met, "saturation_rps": saturation}
