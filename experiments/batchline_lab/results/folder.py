"""Reads an output folder's points, to show or to compare them. It writes nothing there."""

import csv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from batchline.checks import SettingError
from batchline_lab.measure.intervals import Floats, run_intervals
from batchline_lab.measure.metrics import Limits
from batchline_lab.measure.records import Columns
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import PointRecord
from batchline_lab.results.store import Store
from batchline_lab.results.versions import split_versions

TIMES = ("arrival_s", "queue_ms", "ttft_ms", "tpot_ms", "max_itl_ms", "e2el_ms")
ITL_CHECKS = {"median_itl_ms": 50, "p99_itl_ms": 99}


def read_versions(store: Store) -> list[list[PointRecord]]:
    """Return every stored point, in sets that may be compared. The set in results.csv is first."""
    records = {}
    ran_at = {}
    for path in sorted(store.root.glob("points/*/point.json")):
        point = path.parent.name
        with _reading(path.parent):
            record = store.load(point)
            if record is None:
                raise ValueError("point.json is damaged; move that folder out of points/")
            PointResult.from_record(record)  # refuses one that lacks a field
        records[point] = record
        ran_at[point] = (record.get("launched_at", path.stat().st_mtime), record.get("job", 0))
    if not records:
        raise SettingError(
            f"{store.root} is not a sweep's output_dir: it has no points/*/point.json"
        )
    rows = {point: row for row, point in enumerate(store.in_table()) if point in records}
    newest_first = sorted(records, key=lambda point: (point in rows, ran_at[point]), reverse=True)

    def place(record: PointRecord) -> tuple[int, tuple[float, int]]:
        return rows.get(record["point"], len(records)), ran_at[record["point"]]

    versions = split_versions([records[point] for point in newest_first])
    return [sorted(version, key=place) for version in versions]


def comparable_result(store: Store, record: PointRecord) -> PointResult:
    """Return the point with intervals, which its records give if it was stored without them."""
    result = PointResult.from_record(record)
    with _reading(store.folder(result.point)):
        return _with_intervals(store, result) if result.ran and not result.deviations else result


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise SettingError(f"cannot read {folder}: {error}") from None


def _with_intervals(store: Store, result: PointResult) -> PointResult:
    """For a point stored without them: from its records, which are of the first repeat."""
    requests = _read_requests(store.folder(result.point) / "requests.csv")
    gaps_ms = _gaps_from_steps(requests, store.columns(result.point, "steps"))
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
    """Right if each request got a token in every step from its first token to its last."""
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
