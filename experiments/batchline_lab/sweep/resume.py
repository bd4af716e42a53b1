"""Gets a point's record: from the output folder if the point has run, and else by running it."""

import math
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from batchline.checks import SettingError
from batchline_lab.measure.over_repeats import combine
from batchline_lab.results.progress import BeginRun
from batchline_lab.results.provenance import provenance
from batchline_lab.results.record import RESULTS_FORMAT_VERSION, Config, PointRecord
from batchline_lab.results.store import Store
from batchline_lab.sweep.identity import point_id
from batchline_lab.sweep.point import Point, read_point
from batchline_lab.sweep.repeats import run_point
from batchline_lab.sweep.settings import parse_settings


class Obtained(NamedTuple):
    record: PointRecord  # with the config that was asked for
    reused: bool = False


def reuse_or_run(
    store: Store, config: Config, progress: AbstractContextManager[BeginRun], launch_folder: Path
) -> Obtained:
    """A failure is recorded like any result, so that the other points still run."""
    try:
        point = read_point(parse_settings(config), launch_folder)
    except Exception as error:
        return _save_failure(store, _empty_record(point_id(config), config), error)

    identity = point_id(config, point)
    stored = store.load(identity)
    if stored is not None and stored["status"] == "ok" and store.is_whole(stored):
        store.save_record(stored | {"config": _updated(stored["config"], config)})
        notes = stored["notes"] + _on_unscaled_arrivals(stored, point)
        return Obtained(stored | {"config": config, "notes": notes}, reused=True)

    record = _empty_record(identity, config)
    try:
        with progress as begin_run:
            outcome = run_point(point, begin_run)
    except Exception as error:
        return _save_failure(store, record, error)
    record["status"] = "ok"
    record["metrics"] = combine(outcome.repeats, outcome.independent)
    record["repeats"] = list(outcome.repeats)
    record["batch_deviations"] = outcome.deviations
    record["scaled_arrivals"] = True
    record["facts"] = outcome.facts
    record["notes"] = outcome.notes
    store.save(record, outcome.first_run)
    return Obtained(record)


def _on_unscaled_arrivals(stored: PointRecord, point: Point) -> list[str]:
    has_own_times = point.trace is not None and bool(point.trace.requests[-1].time)
    is_drawn = point.settings.workload.rate not in (None, math.inf) and not has_own_times
    if not is_drawn or "scaled_arrivals" in stored:
        return []
    return [
        "Some points are from a release whose arrivals had workload.rate only on average. "
        "To compare them with new ones, use a new output_dir."
    ]


def _empty_record(identity: str, config: Config) -> PointRecord:
    return PointRecord(
        format_version=RESULTS_FORMAT_VERSION,
        point=identity,
        status="failed",
        error=None,
        config=config,
        metrics={},
        repeats=[],
        facts={},
        notes=[],
        provenance=provenance(),
    )


def _save_failure(store: Store, record: PointRecord, error: Exception) -> Obtained:
    if isinstance(error, SettingError):
        record["error"] = str(error)
    else:
        record["error"] = f"{type(error).__name__}: {error}"
        record["traceback"] = "".join(traceback.format_exception(error))
    store.save(record)
    return Obtained(record)


def _updated(stored: Config, current: Config) -> Config:
    """The current settings, followed by any that only the stored point's release knew."""
    merged = dict(current)
    for key, old in stored.items():
        new = merged.setdefault(key, old)
        if isinstance(old, dict) and isinstance(new, dict):
            merged[key] = _updated(old, new)
    return merged
