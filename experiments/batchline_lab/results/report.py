"""What a sweep prints at its end."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from batchline_lab.results.axes import show
from batchline_lab.results.point_result import PointResult

HEADERS = {
    "capacity_rps": "capacity\nreq/s",
    "output_throughput": "output\ntok/s",
    "request_goodput": "goodput\nreq/s",
    "median_ttft_ms": "median\nTTFT ms",
    "p99_ttft_ms": "P99\nTTFT ms",
    "median_tpot_ms": "median\nTPOT ms",
    "p99_itl_ms": "P99\nITL ms",
}


def print_summary(
    console: Console,
    results: Sequence[PointResult],
    axes: Sequence[str],
    notes: Iterable[str],
    root: Path,
) -> None:
    has_limits = any(map(_has_limits, results))
    console.print(_table(results, axes, has_limits), soft_wrap=False)
    for note in dict.fromkeys(notes):
        console.print(note)

    winners = [result for result in results if result.best]
    title = "Best within the limits" if has_limits else "Best"
    for winner in winners:
        console.print(f"{title}: {winner.describe(axes) or 'the only point'}")
    if has_limits and not winners and any(result.is_timed for result in results):
        console.print("No setting meets the limits.")

    console.print(f"Results: {root / 'results.csv'}")
    console.print(f"Plots, and each point's records: {root}")
    if any(root.glob("wandb/offline-run-*")):
        runs = shlex.quote(str(root / "wandb"))
        console.print(f"W&B logged offline. To upload: wandb sync {runs}/offline-run-*")


def explain_failures(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """One message for each cause. It names the points only if others ran."""
    points_by_cause = defaultdict(list)
    for result in results:
        if not result.ran:
            points_by_cause[str(result.error)].append(result.describe(axes))
    if not any(result.ran for result in results):
        return list(points_by_cause)
    messages = []
    for cause, (first, *others) in points_by_cause.items():
        more = f" and {len(others)} more" if others else ""
        messages.append(f"{cause} (at {first}{more})")
    return messages


def _has_limits(result: PointResult) -> bool:
    return any(
        name.startswith("slo.") and name.endswith("_ms") and value is not None
        for name, value in result.settings.items()
    )


def _table(results: Sequence[PointResult], axes: Sequence[str], has_limits: bool) -> Table:
    metrics = list(HEADERS)
    if not any("capacity_rps" in result.metrics for result in results):
        metrics.remove("capacity_rps")
    if not has_limits:
        metrics.remove("request_goodput")

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for axis in axes:
        table.add_column(axis.replace("_", "_\n", 1), justify="right", overflow="fold")
    for metric in metrics:
        table.add_column(HEADERS[metric], justify="right", overflow="fold")
    table.add_column("", justify="left", overflow="fold")
    for result in results:
        settings = [show(result.settings.get(axis)) for axis in axes]
        figures = [_figure(result, metric) for metric in metrics]
        table.add_row(*settings, *figures, _verdict(result))
    return table


def _figure(result: PointResult, metric: str) -> str:
    value = result.metrics.get(metric)
    if value is None:
        return "-"
    decimals = _decimals(value)
    text = f"{value:,.{decimals}f}"
    spread = result.metrics.get(f"{metric}_std")
    return text if spread is None else f"{text} +-{spread:,.{decimals}f}"


def _decimals(value: float) -> int:
    if value >= 100:
        return 0
    return 1 if value >= 10 else 2


def _verdict(result: PointResult) -> str:
    if not result.ran:
        return "failed"
    if not result.is_timed:
        return "not a timing"
    if result.best:
        return "best"
    marks = []
    if result.pareto:
        marks.append("Pareto")
    if not result.meets_slo:
        marks.append("misses")
    return ", ".join(marks)
