"""Fills the template. It escapes every value, and the page may run no script but its own."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from batchline_lab.results.answers import answer_lines
from batchline_lab.results.axes import show
from batchline_lab.results.cautions import misses_mark
from batchline_lab.results.files import write_atomically
from batchline_lab.results.numbers import figure_text
from batchline_lab.results.page.timelines import timelines_of
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import PointRecord
from batchline_lab.results.shown import LABELS, clip, interval_text, printable
from batchline_lab.results.store import Store

HERE = Path(__file__).parent
ROWS_AT_ONCE = 200
MOST_LINES = 200
MOST_IN_LINE = 1000
MOST_IN_CELL = 300


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what it sorts by, if not by its text
    interval: str = ""


class Row(NamedTuple):
    point: str
    settings: list[Cell]
    verdict: str
    figures: list[Cell]
    error: str


def write_report(
    path: Path,
    store: Store,
    records: Sequence[PointRecord],
    results: Sequence[PointResult],
    axes: Sequence[str],
    plots: Sequence[Path],
) -> None:
    environment = Environment(
        loader=FileSystemLoader(HERE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = (HERE / "report.js").read_text(encoding="utf-8")
    metrics = [metric for metric in LABELS if any(_applies(each, metric) for each in results)]
    origins = [
        f"{result.facts['timing']} on {result.facts['device']}" for result in results if result.ran
    ]
    page = environment.get_template("report.html").render(
        name=store.root.resolve().name,
        origins=_bounded(dict.fromkeys(origins)),
        failed=sum(not result.ran for result in results),
        answer=_bounded(answer_lines(results, axes)),
        notes=_bounded(dict.fromkeys(note for record in records for note in record["notes"])),
        axes=axes,
        headers=[LABELS[metric] for metric in metrics],
        rows=[_row(result, axes, metrics) for result in results],
        rows_at_once=ROWS_AT_ONCE,
        plots={plot.stem.replace("_", " "): _base64(plot.read_bytes()) for plot in plots},
        timelines=timelines_of(store, results),
        shared=_shared_settings(results),
        provenance=_provenance(records),
        style=(HERE / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    write_atomically(path, printable(page).encode())


def _applies(result: PointResult, metric: str) -> bool:
    if result.metrics.get(metric) is None:
        return False
    if metric.endswith("_per_gpu"):
        return result.settings.get("tensor_parallel") not in (None, 1)
    if metric == "request_goodput":
        return result.has_limits
    if metric in ("prefix_hit_rate", "preemptions"):
        return result.figure(metric) > 0
    return True


def _row(result: PointResult, axes: Sequence[str], metrics: Sequence[str]) -> Row:
    return Row(
        point=result.point,
        settings=[_setting(result.settings.get(axis)) for axis in axes],
        verdict=_verdict(result),
        figures=[_figure(result, metric) for metric in metrics],
        error=clip(result.error or "", MOST_IN_CELL),
    )


def _setting(value: object) -> Cell:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Cell(clip(show(value), MOST_IN_CELL), float(str(value)) if is_number else None)


def _figure(result: PointResult, metric: str) -> Cell:
    value = result.metrics.get(metric)
    if value is None:
        return Cell("")
    text = f"{round(value, 1):,.10g}" if metric == "preemptions" else figure_text(result, metric)
    return Cell(text, number=value, interval=interval_text(result, metric))


def _verdict(result: PointResult) -> str:
    if not result.ran:
        return "failed"
    if not result.is_timed:
        return "not a timing"
    if result.tied:
        return "tied"
    if result.best:
        return "best"
    marks = {"Pareto": result.pareto, misses_mark(result): not result.meets_slo}
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _shared_settings(results: Sequence[PointResult]) -> dict[str, str]:
    return {
        name: clip(show(value), MOST_IN_LINE)
        for name, value in results[0].settings.items()
        if all(result.settings.get(name) == value for result in results)
    }


def _provenance(records: Sequence[PointRecord]) -> dict[str, str]:
    """A resumed sweep may have more than one of each."""
    values: dict[str, dict[str, None]] = {}
    for record in records:
        origin = record["provenance"]
        facts = {"commit": origin["commit"], "host": origin["host"], **origin["versions"]}
        for name, value in facts.items():
            if value is not None:
                values.setdefault(name, {})[value] = None
    return {name: clip(", ".join(seen), MOST_IN_LINE) for name, seen in values.items()}


def _bounded(lines: Iterable[str]) -> list[str]:
    kept = [clip(line, MOST_IN_LINE) for line in lines]
    if len(kept) > MOST_LINES:
        kept[MOST_LINES:] = [f"and {len(kept) - MOST_LINES:,} more lines"]
    return kept


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
