"""Brings points that releases up to 42ae1b0 stored up to date, in memory. No file is rewritten.

Those releases recorded no inputs, and stored errors in full. The first also stored no intervals.
"""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from batchline_lab.measure.intervals import Floats, run_intervals
from batchline_lab.measure.metrics import Limits
from batchline_lab.measure.records import Columns
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import Config, PointRecord

# Where the releases that stored whole messages began to quote.
RELEASED_QUOTE = re.compile(
    r"(workload\.path=.*?)(?:, column ['\"]|: )"
    r"|((?:the policy's |policy=|backend=|model '|hardware\.path=).*?): ",
    re.DOTALL,
)
RELEASED_EXAMPLE = re.compile(r"(such as|labelled like) (['\"])(?:\\.|.)*?\2")
TIMES = ("arrival_s", "queue_ms", "ttft_ms", "tpot_ms", "max_itl_ms", "e2el_ms")
ITL_CHECKS = {"median_itl_ms": 50, "p99_itl_ms": 99}


def lacks_inputs(record: PointRecord) -> bool:
    return "inputs" not in record


def without_quoted_content(record: PointRecord) -> PointRecord:
    """Remove what a release stored of a user's files, so that showing the point copies none."""
    if not lacks_inputs(record):
        return record
    error = record["error"]
    if error and "traceback" in record:
        error = f"{error.partition(':')[0]} (details in its point.json)"
    elif error and (found := RELEASED_QUOTE.match(error)):
        error = f"{found[1] or found[2]} (details in its point.json)"
    notes = [RELEASED_EXAMPLE.sub(r"\1 …", note) for note in record["notes"]]
    return record | {"error": error, "notes": notes}


def with_origins(records: list[PointRecord]) -> list[PointRecord]:
    """State the commit and host as conditions where a release mixed several in one folder."""
    released = list(filter(lacks_inputs, records))
    commits = {record["provenance"]["commit"] for record in released}
    hosts = {_host(record) for record in released} - {None}

    def origin(record: PointRecord) -> Config:
        commit: Config = {"executor.commit": record["provenance"]["commit"]}
        host: Config = {"executor.host": _host(record)}
        return (commit if len(commits) > 1 else {}) | (host if len(hosts) > 1 else {})

    return [record | {"config": record["config"] | origin(record)} for record in records]


def _host(record: PointRecord) -> str | None:
    return record["provenance"]["host"] if record["facts"].get("timing") == "measured" else None


def with_intervals(result: PointResult, requests_csv: Path, steps: Columns) -> PointResult:
    """Add intervals to a point that has none, from the records of its first repeat."""
    requests = _read_requests(requests_csv)
    gaps_ms = _gaps_from_steps(requests, steps)
    if not _reproduces_itl(gaps_ms, result):
        gaps_ms = np.empty(0)
    limits = Limits.model_validate(
        {name: result.settings[f"slo.{name}"] for name in Limits.model_fields}
    )
    intervals = run_intervals(requests, gaps_ms, limits)

    bounds = {}
    for metric in intervals.deviations:
        shift = result.figure(metric) - result.each_repeat(metric)[0]
        for bound in (f"{metric}_low", f"{metric}_high"):
            bounds[bound] = intervals.bounds[bound] + shift
    return replace(result, metrics={**result.metrics, **bounds}, deviations=[intervals.deviations])


def _read_requests(path: Path) -> Columns:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    needed = (*TIMES, "output_tokens")
    if not rows or not rows[0].keys() >= set(needed):
        raise ValueError(f"{path.name} is not as the sweep wrote it")
    return {name: np.array([float(row[name] or "nan") for row in rows]) for name in needed}


def _gaps_from_steps(requests: Columns, steps: Columns) -> Floats:
    """Rebuild the token gaps, assuming that a request got a token in every step that it ran."""
    ends_ms = 1000 * (steps["start_s"] + steps["scheduler_s"] + steps["model_s"])
    step_gaps = np.diff(ends_ms, prepend=0.0)
    done = ~np.isnan(requests["e2el_ms"])
    finished_ms = (1000 * requests["arrival_s"] + requests["e2el_ms"])[done]
    last_steps = np.searchsorted((ends_ms[:-1] + ends_ms[1:]) / 2, finished_ms)  # the nearest
    gaps = [
        step_gaps[np.arange(last - int(tokens) + 2, last + 1).clip(min=0)]
        for last, tokens in zip(last_steps, requests["output_tokens"][done], strict=True)
    ]
    return np.concatenate([np.empty(0), *gaps])


def _reproduces_itl(gaps_ms: Floats, result: PointResult) -> bool:
    if len(gaps_ms) == 0:
        return False
    rebuilt = [gaps_ms.mean(), *np.percentile(gaps_ms, list(ITL_CHECKS.values()))]
    stored = [result.each_repeat(metric)[0] for metric in ("mean_itl_ms", *ITL_CHECKS)]
    return bool(np.allclose(rebuilt, stored, rtol=0.02))
