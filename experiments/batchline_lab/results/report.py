"""What a sweep prints."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from batchline_lab.results.answers import Row, build_table, describe, is_timed, show, swept_axes
from batchline_lab.results.store import Record
from batchline_lab.sweep import point

COLUMNS = {
    "capacity_rps": "capacity\nreq/s",
    "output_throughput": "output\ntok/s",
    "request_goodput": "goodput\nreq/s",
    "median_ttft_ms": "median\nTTFT ms",
    "p99_ttft_ms": "P99\nTTFT ms",
    "median_tpot_ms": "median\nTPOT ms",
    "p99_itl_ms": "P99\nITL ms",
}


def make_console() -> Console:
    """Users' text is printed as it is: no markup, and no line breaks inside paths."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


@contextmanager
def request_progress(console: Console, heading: str) -> Iterator[point.Progress]:
    """Redrawn a hundred times a run at most, and by no thread, so that it does not disturb timings."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(heading, total=None)

        def begin(total: int) -> Callable[[], None]:
            bar.reset(task, total=total)

            def advance() -> None:
                bar.update(
                    task, advance=1, refresh=bar.tasks[0].completed % (total // 100 + 1) == 0
                )

            return advance

        yield begin


def point_line(heading: str, record: Record, reused: bool) -> str:
    if record["status"] != "ok":
        return f"{heading}: failed"
    metrics, origin = record["metrics"], ", from an earlier run" if reused else ""
    figures = f"{metrics['completed']:,.0f} requests, {metrics['output_throughput']:,.1f} tok/s"
    return f"{heading}: {figures}, {record['facts']['timing']}{origin}"


def _figure(row: Row, name: str) -> str:
    if (value := row.get(name)) is None:
        return "-"
    digits, spread = 0 if value >= 100 else 1 if value >= 10 else 2, row.get(f"{name}_std")
    return f"{value:,.{digits}f}" + ("" if spread is None else f" +-{spread:,.{digits}f}")


def _table(rows: Sequence[Row], axes: Sequence[str], has_limits: bool) -> Table:
    names = [
        name
        for name in COLUMNS
        if any(name in row for row in rows) and (has_limits or name != "request_goodput")
    ]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in (
        *(axis.replace("_", "_\n", 1) for axis in axes),
        *(COLUMNS[name] for name in names),
        "",
    ):
        table.add_column(header, justify="right" if header else "left", overflow="fold")
    for row in rows:
        marks = {
            "failed": row["status"] != "ok",
            "best": row["best"],
            "Pareto": row["pareto"] and not row["best"],
        }
        marks |= {
            "misses": is_timed(row) and not row["meets_slo"],
            "not a timing": row["status"] == "ok" and not is_timed(row),
        }
        cells = (*(show(row.get(axis)) for axis in axes), *(_figure(row, name) for name in names))
        table.add_row(*cells, ", ".join(mark for mark, applies in marks.items() if applies))
    return table


def print_summary(console: Console, records: Sequence[Record], root: Path) -> None:
    rows, axes = build_table(records), swept_axes(records)
    has_limits = any(
        value is not None
        for row in rows
        for name, value in row.items()
        if name.startswith("slo.") and name.endswith("_ms")
    )
    console.print(_table(rows, axes, has_limits), soft_wrap=False)
    for note in dict.fromkeys(note for record in records for note in record["notes"]):
        console.print(note)
    best = [row for row in rows if row["best"]]
    for row in best:
        console.print(
            f"Best{' within the limits' if has_limits else ''}: {describe(row, axes) or 'the only point'}"
        )
    if has_limits and not best and any(map(is_timed, rows)):
        console.print("No setting meets the limits.")
    console.print(f"Results: {root / 'results.csv'}")
    console.print(f"Plots, and each point's records: {root}")
    if any(root.glob("wandb/offline-run-*")):
        console.print(
            f"W&B logged offline. To upload: wandb sync {shlex.quote(str(root / 'wandb'))}/offline-run-*"
        )
