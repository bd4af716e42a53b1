"""Gets a point's record: a stored one if nothing that decides it has changed, or else a new one."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from batchline.checks import SettingError
from batchline_lab.measure.over_repeats import combine
from batchline_lab.results.failures import for_terminal, stored_error, stored_traceback
from batchline_lab.results.files import write_atomically
from batchline_lab.results.progress import BeginRun
from batchline_lab.results.provenance import provenance
from batchline_lab.results.record import RESULTS_FORMAT_VERSION, Config, PointRecord
from batchline_lab.results.store import Store
from batchline_lab.results.versions import Inputs, conflicts, listed
from batchline_lab.sweep import code, identity
from batchline_lab.sweep.grid import Job
from batchline_lab.sweep.point import Point, read_point
from batchline_lab.sweep.repeats import run_point
from batchline_lab.sweep.settings import parse_settings


class Obtained(NamedTuple):
    record: PointRecord  # with the config that was asked for
    reused: bool = False
    cause: str | None = None  # of a failure, in full: for the terminal alone


@dataclass(frozen=True)
class Resume:
    store: Store
    folder: Path  # the launch's
    start: identity.Start

    def reuse_or_run(
        self, job: Job, progress: AbstractContextManager[BeginRun], say: Callable[[str], None]
    ) -> Obtained:
        """A failure is recorded like any result, so that the other points still run."""
        try:
            point = read_point(parse_settings(job.config), self.folder)
            inputs = identity.settled_inputs(point, self.start)
            inputs |= identity.file_inputs(point, self.start)
            self._require_as_for_other_points(inputs)
        except Exception as error:
            return self._fail(job, error)

        if stored := self._reusable(job.config, inputs, say):
            record = stored | {"config": job.config}  # `wandb` and `plots` may differ
            self.store.save_record(record)
            self.store.remove(identity.settings_id(job.config))  # an earlier failure
            return Obtained(record, reused=True)

        try:
            self._require_unedited_code(point)
            with progress as begin_run:
                outcome = run_point(point, begin_run)
            self._require_unedited_code(point)
            inputs |= self._files_after_running(point)
        except Exception as error:
            return self._fail(job, error)
        record = self._empty_record(identity.point_id(job.config, inputs), job, inputs)
        record["status"] = "ok"
        record["metrics"] = combine(outcome.repeats, outcome.independent)
        record["repeats"] = list(outcome.repeats)
        record["batch_deviations"] = outcome.deviations
        record["facts"] = outcome.facts
        record["notes"] = outcome.notes
        self.store.save(record, outcome.first_run)
        self.store.remove(identity.settings_id(job.config))
        return Obtained(record)

    def _reusable(
        self, config: Config, inputs: Inputs, say: Callable[[str], None]
    ) -> PointRecord | None:
        changes = []
        for stored in self.store.starting_with(identity.settings_id(config)):
            if stored["status"] != "ok":
                continue
            changed = _changed(stored["inputs"], inputs)
            if not changed and self.store.is_whole(stored):
                return stored
            changes.append(changed)
        if changes and (fewest := min(changes, key=len)):
            say(f"running again, since {listed(fewest)} changed. The earlier result is kept.")
        elif changes:
            say("running again, since its records are damaged.")
        return None

    def _files_after_running(self, point: Point) -> Inputs:
        """Check the files again, and add those that only running could show."""
        inputs = identity.file_inputs(point, self.start)
        # One process loads the modules of many points, and another point's are not this one's.
        of_any_point = self._require_as_for_other_points(inputs)
        found = identity.found_by_running(point, self.start)
        return inputs | {name: found[name] for name in found.keys() - of_any_point.keys()}

    def _require_as_for_other_points(self, inputs: Inputs) -> Inputs:
        """Return the inputs of all of this launch's points so far."""
        path = self.folder / "inputs.json"
        with FileLock(path.with_suffix(".lock")):
            known: Inputs = json.loads(path.read_bytes()) if path.exists() else {}
            if changed := conflicts(known, inputs):
                raise _changed_meanwhile(changed)
            if inputs.keys() - known.keys():
                write_atomically(path, json.dumps(known | inputs).encode())
        return known | inputs

    def _require_unedited_code(self, point: Point) -> None:
        starts_ranks = not point.settings.simulated and point.settings.engine.tensor_parallel > 1
        if edited := code.edited_since(self.start.own_code, starts_ranks):
            raise _changed_meanwhile(edited)

    def _fail(self, job: Job, error: Exception) -> Obtained:
        record = self._empty_record(identity.settings_id(job.config), job, self.start.inputs)
        record["error"] = stored_error(error)
        if error.__cause__ or not isinstance(error, SettingError):
            record["traceback"] = stored_traceback(error)
        self.store.save(record)
        return Obtained(record, cause=for_terminal(error))

    def _empty_record(self, point: str, job: Job, inputs: Inputs) -> PointRecord:
        return PointRecord(
            format_version=RESULTS_FORMAT_VERSION,
            point=point,
            status="failed",
            error=None,
            config=job.config,
            metrics={},
            repeats=[],
            facts={},
            notes=[],
            provenance=provenance(),
            inputs=inputs,
            launched_at=self.start.time,
            job=job.number,
        )


def _changed(stored: Inputs, current: Inputs) -> list[str]:
    """A file that only the stored point names was found by running it, so it is read here."""
    changed = [name for name in current if stored.get(name) != current[name]]
    for name in stored.keys() - current.keys():
        path = Path(name)
        if path.is_absolute() and code.file_digest(path) != stored[name]:
            changed.append(name)
    return changed


def _changed_meanwhile(names: list[str]) -> SettingError:
    return SettingError(
        f"{listed(names)} changed during the sweep, so this point would not compare with the "
        "others; run the sweep again"
    )
