"""Gets a point's record: a stored one if nothing that decides it has changed, or else a new one."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from batchline.checks import SettingError
from batchline_lab.results.failures import for_terminal, stored_error, stored_traceback
from batchline_lab.results.provenance import provenance
from batchline_lab.results.record import (
    BUSY,
    RESULTS_FORMAT_VERSION,
    Config,
    Inputs,
    PointRecord,
    conflicts,
    listed,
)
from batchline_lab.results.store import Store, write_atomically
from batchline_lab.results.terminal import BeginRun
from batchline_lab.sweep import code, identity
from batchline_lab.sweep.grid import GridPoint
from batchline_lab.sweep.point import Point, read_point
from batchline_lab.sweep.run import run_point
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
        self,
        grid_point: GridPoint,
        progress: AbstractContextManager[BeginRun],
        say: Callable[[str], None],
    ) -> Obtained:
        """Reuse or run the point. A failure is recorded too, so that the other points still run."""
        try:
            point = read_point(parse_settings(grid_point.config), self.folder)
            inputs = identity.settled_inputs(point, self.start)
            inputs |= identity.file_inputs(point, self.start)
            self._require_as_for_other_points(inputs)
        except Exception as error:
            return self._fail(grid_point, error)

        if stored := self._reusable(grid_point.config, inputs, say):
            # The settings that change no figure may differ.
            record = stored | {"config": grid_point.config, "command": grid_point.command}
            self.store.save_record(record)
            self.store.remove(identity.settings_id(grid_point.config))  # an earlier failure
            return Obtained(record, reused=True)

        try:
            self._require_unedited_code(point)
            with progress as begin_run:
                outcome = run_point(point, begin_run)
            self._require_unedited_code(point)
            inputs |= self._files_after_running(point)
        except Exception as error:
            return self._fail(grid_point, error)
        point_id = identity.point_id(grid_point.config, inputs)
        record = {**self._empty_record(point_id, grid_point, inputs), **outcome.fields}
        self.store.save(record, outcome.first_run)
        self.store.remove(identity.settings_id(grid_point.config))
        return Obtained(record)

    def _reusable(
        self, config: Config, inputs: Inputs, say: Callable[[str], None]
    ) -> PointRecord | None:
        changes = []
        for stored in self.store.starting_with(identity.settings_id(config)):
            if stored["status"] != "ok" or stored["facts"]["timing"] == BUSY:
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
        """Refuse inputs that conflict with the launch's other points, and return all inputs."""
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

    def _fail(self, grid_point: GridPoint, error: Exception) -> Obtained:
        record = self._empty_record(
            identity.settings_id(grid_point.config), grid_point, self.start.inputs
        )
        record["error"] = stored_error(error)
        if error.__cause__ or not isinstance(error, SettingError):
            record["traceback"] = stored_traceback(error)
        self.store.save(record)
        return Obtained(record, cause=for_terminal(error))

    def _empty_record(self, point: str, grid_point: GridPoint, inputs: Inputs) -> PointRecord:
        return PointRecord(
            format_version=RESULTS_FORMAT_VERSION,
            point=point,
            status="failed",
            error=None,
            config=grid_point.config,
            metrics={},
            repeats=[],
            facts={},
            notes=[],
            provenance=provenance(),
            inputs=inputs,
            launched_at=self.start.time,
            job=grid_point.number,
            command=grid_point.command,
        )


def _changed(stored: Inputs, current: Inputs) -> list[str]:
    """Name the inputs that changed, with the files that only running the stored point found."""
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
