"""One launch of a sweep. Its jobs may run in other processes, so they meet only through files."""

import fcntl
import json
import math
import os
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from batchline.checks import SettingError
from batchline_lab.results.migrations import lacks_inputs
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.provenance import usable_cores
from batchline_lab.results.record import PointRecord, from_json, split_versions, swept_axes, to_json
from batchline_lab.results.store import Store, remove_unfinished, write_atomically
from batchline_lab.results.table import build_table, write_table
from batchline_lab.results.terminal import (
    explain_failures,
    make_console,
    point_line,
    request_progress,
)
from batchline_lab.sweep.grid import GridPoint
from batchline_lab.sweep.identity import Start
from batchline_lab.sweep.publish import draw_point, show_points, track_point, track_sweep
from batchline_lab.sweep.reaper import reaping
from batchline_lab.sweep.resume import Resume

# While a sweep runs its table is rebuilt this seldom, which keeps that a small share of the time.
REBUILD_EVERY_S = 1.0
REBUILD_EVERY_S_PER_POINT = 0.03
NOT_REUSED = (
    "This folder has points from a release that did not record its code, so none of them "
    "is reused. They are kept, and batchline-report shows them."
)


@dataclass(frozen=True)
class Launch:
    store: Store
    folder: Path  # holds the record of each finished job
    earlier: list[str]  # the points of the table that it found
    start: Start
    process: int = field(default_factory=os.getpid)
    causes: dict[str, str] = field(default_factory=dict)  # of this process's failures, by point

    def run_grid_point(self, grid_point: GridPoint) -> None:
        console = make_console()
        heading = f"[{grid_point.number + 1}/{grid_point.total}] {grid_point.label}".strip()

        def say(text: str) -> None:
            line = f"{heading}: {text}"
            console.print(line)
            if (
                "SUBMITIT_EXECUTOR" in os.environ and os.getpid() != self.process
            ):  # its output is a log
                write_atomically(
                    self.folder / f"{grid_point.number}.said", json.dumps(line).encode()
                )

        turn = alone_on_its_cores(lambda: say("waiting for another sweep's point on these cores."))
        with nullcontext() if grid_point.config.get("executor") == "sim" else turn:
            resume = Resume(self.store, self.folder, self.start)
            obtained = resume.reuse_or_run(grid_point, request_progress(console, heading), say)
            content = to_json(obtained.record)
            record = from_json(content)  # as it is stored, with null for NaN
            if obtained.cause is not None:
                self._hand_to_terminal(record["point"], obtained.cause)
            write_atomically(self.folder / f"{grid_point.number}.point", content)
            rebuild_every_s = REBUILD_EVERY_S + REBUILD_EVERY_S_PER_POINT * grid_point.number
            if self._table_age_s() > rebuild_every_s:
                self.write_table_so_far()

            console.print(point_line(heading, record, obtained.reused))
            if record["status"] == "ok":
                track_point(self.store, record, grid_point.label, console)
                draw_point(self.store, PointResult.from_record(record), grid_point.label, console)

    def write_table_so_far(self) -> None:
        """Write the finished points to results.csv, with earlier rows that compare with them."""
        records = self._records()
        if not records:
            return
        found = [record for record in map(self.store.load, self.earlier) if record]
        comparable = split_versions(records + found)[0]
        write_table(self.store.root / "results.csv", build_table(comparable))

    def finish(self) -> list[str]:
        """Write, draw and print the results, and return why points failed."""
        console = make_console()
        records = self._records()
        results = build_table(records)
        axes = swept_axes(records)
        for path in self._in_grid_order("*.said"):
            console.print(json.loads(path.read_bytes()))
        if records:
            plots = any(record["config"].get("plots") for record in records)
            show_points(self.store, records, self.store.root, plots, console)
        if any(result.ran for result in results):  # else the command was wrong, and is not logged
            for record, result in zip(records, results, strict=True):
                track_point(self.store, record, result.describe(axes), console)
            track_sweep(self.store, records, results, axes, console)
            if any(self.store.root.glob("wandb/offline-run-*")):
                runs = shlex.quote(str(self.store.root / "wandb"))
                console.print(f"W&B logged offline. To upload: wandb sync {runs}/offline-run-*")
        for path in self.folder.glob("*.cause"):
            self.causes[path.stem] = json.loads(path.read_bytes())
        shutil.rmtree(self.folder, ignore_errors=True)
        return explain_failures(results, axes, self.causes)

    def _hand_to_terminal(self, point: str, cause: str) -> None:
        """Keep a failure's cause for the end. A worker's output may be a log, so it uses a file."""
        if os.getpid() == self.process:
            self.causes[point] = cause
        else:
            write_atomically(self.folder / f"{point}.cause", json.dumps(cause).encode())

    def _table_age_s(self) -> float:
        table = self.store.root / "results.csv"
        return time.time() - table.stat().st_mtime if table.exists() else math.inf

    def _records(self) -> list[PointRecord]:
        """Return the records of this launch's points alone, in the grid's order."""
        return [from_json(path.read_bytes()) for path in self._in_grid_order("*.point")]

    def _in_grid_order(self, pattern: str) -> list[Path]:
        return sorted(self.folder.glob(pattern), key=lambda path: int(path.stem))


@contextmanager
def open_launch(output_dir: Path, launcher: str) -> Iterator[Launch]:
    start = Start.now()
    store = Store(output_dir)
    with using_folder(output_dir) as launches:
        if any(map(lacks_inputs, store.starting_with(""))):
            print(NOT_REUSED, flush=True)
        folder = launches / uuid.uuid4().hex[:12]
        # A cluster's jobs outlive the command, and need the folder. The next launch removes it.
        on_cluster = launcher == "submitit_slurm"
        with nullcontext() if on_cluster else reaping(folder, has_workers=launcher != "basic"):
            folder.mkdir(mode=0o700)
            yield Launch(store, folder, earlier=store.in_table(), start=start)


@contextmanager
def using_folder(output_dir: Path) -> Iterator[Path]:
    """Lock the output folder, clear what a killed command left, and yield the launches' folder."""
    launches = output_dir / ".launches"
    try:
        launches.mkdir(parents=True, exist_ok=True)
        lock = FileLock(launches / "lock").acquire(timeout=0)
    except Timeout:
        raise SettingError(f"output_dir={output_dir} is in use by another sweep") from None
    except OSError as error:
        raise SettingError(f"output_dir={output_dir} cannot be written: {error.strerror}") from None
    with lock:
        remove_unfinished(output_dir)
        for left in launches.glob("*/"):
            shutil.rmtree(left, ignore_errors=True)
        yield launches


@contextmanager
def alone_on_its_cores(on_wait: Callable[[], None]) -> Iterator[None]:
    """Wait until no other real point of this user runs on a core that this process may use.

    Each core is one byte of a lock file. Taking them in order rules out a deadlock.
    """
    path = Path(tempfile.gettempdir(), f"batchline-cores-{os.getuid()}.lock")
    with path.open("a") as file:
        has_waited = False
        for core in usable_cores():
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
            except (BlockingIOError, PermissionError):
                if not has_waited:
                    on_wait()
                has_waited = True
                fcntl.lockf(file, fcntl.LOCK_EX, 1, core)
        yield
