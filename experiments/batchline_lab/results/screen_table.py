"""The table that a sweep prints. One that would be too wide is printed in two parts."""

from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from batchline_lab.results.axes import show
from batchline_lab.results.cautions import misses_mark
from batchline_lab.results.numbers import figure_text, rounded
from batchline_lab.results.point_result import PointResult

WIDEST = 100
RATES = {
    "capacity_rps": "capacity\nreq/s",
    "capacity_rps_per_gpu": "capacity\nper GPU",
    "output_throughput": "output\ntok/s",
    "output_throughput_per_gpu": "output\nper GPU",
    "request_goodput": "goodput\nreq/s",
}
DETAILS = {
    "median_ttft_ms": "median\nTTFT ms",
    "p99_ttft_ms": "P99\nTTFT ms",
    "median_tpot_ms": "median\nTPOT ms",
    "p99_itl_ms": "P99\nITL ms",
    "prefix_hit_rate": "prefix\nhit rate",
    "draft_acceptance_rate": "drafts\naccepted",
    "tokens_per_step": "tokens\na step",
    "preemptions": "preemptions",
}


class Column(NamedTuple):
    header: str
    cells: list[str]

    @property
    def width(self) -> int:
        """With the space before it."""
        return 2 + max(
            len(line) for text in (self.header, *self.cells) for line in text.split("\n")
        )


def print_tables(console: Console, results: Sequence[PointResult], axes: Sequence[str]) -> None:
    def columns(headers: dict[str, str]) -> list[Column]:
        return [
            Column(header, [_cell(result, metric) for result in results])
            for metric, header in headers.items()
            if any(_applies(result, metric) for result in results)
        ]

    settings = [
        Column(axis.replace("_", "_\n", 1), [show(result.settings.get(axis)) for result in results])
        for axis in axes
    ]
    rates = columns(RATES)
    details = columns(DETAILS)
    verdicts = Column("", [_verdict(result) for result in results])

    parts = [[*settings, *rates, *details, verdicts]]
    width = min(console.width, WIDEST)
    if sum(column.width for column in parts[0]) > width:
        parts = [[*settings, *rates, verdicts], [*settings, *details]]
    for part in parts:
        console.print(_table(part), soft_wrap=False)
    if any(result.interval("output_throughput") for result in results):
        console.print("Under each figure is its 95% interval.")


def _table(columns: Sequence[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(
            column.header, justify="right" if column.header else "left", overflow="fold"
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*row)
    return table


def _applies(result: PointResult, metric: str) -> bool:
    if metric not in result.metrics:
        return False
    if metric.endswith("_per_gpu"):
        return result.settings.get("tensor_parallel") not in (None, 1)
    if metric == "request_goodput":  # at capacity, it repeats the capacity
        return result.has_limits and "capacity_rps" not in result.metrics
    if metric == "prefix_hit_rate":
        return bool(result.settings.get("prefix_caching"))
    if metric in ("draft_acceptance_rate", "tokens_per_step"):
        return result.figure("drafted_tokens") > 0
    if metric == "preemptions":
        return result.figure(metric) > 0
    return True


def _cell(result: PointResult, metric: str) -> str:
    value = result.metrics.get(metric)
    if value is not None and metric in ("prefix_hit_rate", "draft_acceptance_rate"):
        return f"{value:.1%}"
    if value is not None and metric == "tokens_per_step":
        return f"{value:.2f}"
    if value is not None and metric == "preemptions":
        return f"{round(value, 1):,.10g}"
    text = figure_text(result, metric)
    if interval := result.interval(metric):
        return f"{text}\n{rounded(interval.low)}-{rounded(interval.high)}"
    if spread := result.metrics.get(f"{metric}_std"):  # all that an earlier release stored
        return f"{text}\nsd {rounded(spread)}"
    return text


def _verdict(result: PointResult) -> str:
    if not result.ran:
        return "failed"
    if not result.is_timed:
        return "not a timing"
    if result.tied:
        return "tied"
    if result.best:
        return "best"
    marks = []
    if result.pareto:
        marks.append("Pareto")
    if not result.meets_slo:
        marks.append(misses_mark(result).replace(" ", "\n"))
    return "\n".join(marks)
