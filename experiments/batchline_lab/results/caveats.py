"""What a reader should know before trusting a sweep's figures, each thing once."""

from collections.abc import Iterator, Sequence

from batchline_lab.measure.contention import ALLOW_BUSY
from batchline_lab.measure.intervals import INTERVAL_RUNS, MIN_RUNS
from batchline_lab.results.limits import limits_in_doubt
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.ratios import DRIFT
from batchline_lab.results.record import BUSY, PointRecord

REQUESTS_FOR_A_P99 = 1000  # ten then lie beyond it


def caveat_lines(records: Sequence[PointRecord], results: Sequence[PointResult]) -> list[str]:
    timed = [result for result in results if result.is_timed]
    lines = [note for record in records for note in record["notes"]]
    lines += _on_the_simulator([each for each in timed if each.facts["timing"] == "simulated"])
    lines += cautions_on_samples(timed)
    if any(result.capacity_is_upper_bound for result in timed):
        lines.append("A capacity marked <= is an upper bound: a longer run may not hold it.")
    lines += [doubt for result in timed if result.best for doubt in limits_in_doubt(result)]
    if any(result.ratios for result in timed) and not all(result.ratios for result in timed):
        lines.append("Some points have no ratios, because their baseline did not run.")
    if busy := sum(result.facts.get("timing") == BUSY for result in results):
        lines += [
            f"warning: other processes took cores from {busy} of {len(results)} points, "
            "which are left out of the answer.",
            f"Run again with this output_dir to time only those. {ALLOW_BUSY}=1 skips the check.",
        ]
    return list(dict.fromkeys(lines))


def cautions_on_samples(results: Sequence[PointResult]) -> list[str]:
    """Say which figures rest on too little, and what would give them more."""
    lines = [_why_no_interval(each) for each in results if not each.interval("output_throughput")]
    if any(each.spread.is_resampled and each.interval("output_throughput") for each in results):
        lines.append("A trace's TTFT has no interval: try its other parts, with workload.skip.")
    fewest = min((result.figure("completed") for result in results), default=REQUESTS_FOR_A_P99)
    if fewest < REQUESTS_FOR_A_P99:
        lines.append(
            f"warning: a P99 rests on too few samples: {fewest:,.0f} requests, "
            f"where it needs {REQUESTS_FOR_A_P99:,} (workload.num_requests)."
        )
    return list(dict.fromkeys(lines))


def _why_no_interval(result: PointResult) -> str:
    if "interval_runs" not in result.settings:
        return "Points from an earlier release are shown without intervals. Run them again for one."
    if result.facts["timing"] == "measured":
        return f"No intervals: real timings within {DRIFT:.0%} may differ by chance. Use repeats=5."
    if len(result.spread.runs) >= MIN_RUNS:
        return "No intervals: in one of the runs for them, no request completed."
    return (
        f"No intervals: interval_runs={INTERVAL_RUNS} gives them, "
        f"and takes {INTERVAL_RUNS + 1} times as long."
    )


def _on_the_simulator(results: Sequence[PointResult]) -> Iterator[str]:
    if not results:
        return
    tpots = [result.facts.get("expected_tpot_error") for result in results]
    ttfts = [result.facts.get("expected_ttft_error") for result in results]
    if not all(tpots):
        yield "Simulated, not measured, with an unknown error: see outside_validation in the CSV."
        return
    errors = f"{max(filter(None, tpots)):.0%} in TPOT"
    if all(ttfts):
        errors += f" and {max(filter(None, ttfts)):.0%} in TTFT"
    if any(result.facts.get("outside_validation") for result in results):
        errors += ", or more (CSV: outside_validation)"
    yield f"Simulated: the median error is {errors}."
