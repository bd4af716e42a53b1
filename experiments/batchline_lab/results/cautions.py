"""What weakens a sweep's answer, and which limits a point misses."""

from collections.abc import Sequence

from batchline_lab.results.numbers import rounded
from batchline_lab.results.point_result import PointResult

# Ten requests then lie beyond the P99.
REQUESTS_FOR_A_P99 = 1000
LIMITED_LATENCIES = ("ttft", "tpot", "itl", "e2el")
STATISTIC_AT: dict[object, str] = {50: "median", 99: "p99"}


def cautions_on_samples(results: Sequence[PointResult]) -> list[str]:
    fewest = min((result.figure("completed") for result in results), default=REQUESTS_FOR_A_P99)
    if fewest >= REQUESTS_FOR_A_P99:
        return []
    return [
        f"warning: a P99 rests on too few samples: {fewest:,.0f} requests, "
        f"where it needs {REQUESTS_FOR_A_P99:,} (workload.num_requests)."
    ]


def cautions(results: Sequence[PointResult]) -> list[str]:
    timed = [result for result in results if result.is_timed]
    lines = cautions_on_samples(timed)
    if any("output_throughput_low" not in result.metrics for result in timed):
        lines.append("Some points were stored without intervals. A new output_dir gives them one.")
    if any(result.capacity_is_upper_bound for result in timed):
        lines.append("A capacity marked <= is an upper bound: a longer run may not hold it.")
    doubts = [doubt for result in timed if result.best for doubt in _limits_in_doubt(result)]
    return lines + list(dict.fromkeys(doubts))


def missed_limits(result: PointResult) -> dict[str, str]:
    """Return each limit that the point misses: its short name, and a phrase with the figures."""
    if result.meets_slo:
        return {}

    def worst(metric: str) -> float:
        """A point misses a limit if any of its repeats does."""
        return max(run.get(metric) or 0.0 for run in result.repeats or [result.metrics])

    missed = {}
    percentile = result.settings.get("slo.percentile")
    for latency in LIMITED_LATENCIES:
        limit = result.settings.get(f"slo.{latency}_ms")
        # An earlier release stored only the median and the P99.
        reached = worst(f"slo_{latency}_ms") or worst(
            f"{STATISTIC_AT.get(percentile)}_{latency}_ms"
        )
        if isinstance(limit, int | float) and reached > limit:
            missed[latency.upper()] = (
                f"slo.{latency}_ms={limit:g} (P{percentile:g} is {rounded(reached)})"
            )
    queue_s = worst("median_queue_ms") / 1000
    limit = result.settings.get("capacity.max_queue_s")
    if "capacity_rps" in result.metrics and isinstance(limit, int | float) and queue_s > limit:
        missed["queue"] = f"capacity.max_queue_s={limit:g} (the median is {rounded(queue_s)})"
    if (failed := worst("failed") - worst("unservable")) > 0:
        missed["completion"] = f"completion ({failed:,.0f} of its requests failed)"
    return missed


def misses_mark(result: PointResult) -> str:
    """Return a mark such as "misses TTFT, ITL", or nothing for a point that meets its limits."""
    return "" if result.meets_slo else f"misses {', '.join(missed_limits(result)) or 'a limit'}"


def misses_key(results: Sequence[PointResult]) -> str:
    """Return what a plot's mark for a miss stands for, such as "misses TTFT or ITL"."""
    names = dict.fromkeys(name for result in results for name in missed_limits(result))
    return f"misses {' or '.join(names) or 'a limit'}"


def _limits_in_doubt(result: PointResult) -> list[str]:
    if "capacity_rps" in result.metrics:  # a search ends at a limit, by design
        return []
    statistic = STATISTIC_AT.get(result.settings.get("slo.percentile"))
    doubts = []
    for latency in LIMITED_LATENCIES:
        limit = result.settings.get(f"slo.{latency}_ms")
        interval = result.interval(f"{statistic}_{latency}_ms")
        if interval and isinstance(limit, int | float) and interval.high > limit:
            doubts.append(
                f"warning: the best setting may miss slo.{latency}_ms={limit:g}, "
                "which lies within its interval."
            )
    return doubts
