"""What weakens a sweep's answer."""

from collections.abc import Sequence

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
