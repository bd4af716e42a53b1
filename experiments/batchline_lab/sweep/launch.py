"""One launch of a sweep. Its jobs may run in other processes, so they meet only through files."""

import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from batchline.checks import SettingError
from batchline_lab.results.axes import swept_axes
from batchline_lab.results.files import remove_unfinished, write_atomically
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.progress import make_console, point_line, request_progress
from batchline_lab.results.record import PointRecord, from_json, to_json
from batchline_lab.results.report import explain_failures, print_sync_command
from batchline_lab.results.store import Store
from batchline_lab.results.table import build_table, write_table
from batchline_lab.results.versions import split_versions
from batchline_lab.sweep.grid import Job
from batchline_lab.sweep.identity import Start
from batchline_lab.sweep.machine import alone_on_its_cores
from batchline_lab.sweep.publish import draw_point, show_points, track_point, track_sweep
from batchline_lab.sweep.reaper import reaping
from batchline_lab.sweep.resume import Resume

# While a sweep runs its table is rebuilt this seldom, which keeps that a small share of the time.
REBUILD_EVERY_S = 1.0
REBUILD_EVERY_S_PER_POINT = 0.03


@dataclass(frozen=True)
class Launch:
    store: Store
    folder: Path  # holds the record of each finished job
    earlier: list[str]  # the points of the table that it found
    start: Start
    process: int = field(default_factory=os.getpid)
    causes: dict[str, str] = field(default_factory=dict)  # of this process's failures, by point

    def run_job(self, job: Job) -> None:
        console = make_console()
        heading = f"[{job.number + 1}/{job.total}] {job.label}".strip()

        def say(text: str) -> None:
            line = f"{heading}: {text}"
            console.print(line)
            if "SUBMITIT_EXECUTOR" in os.environ and os.getpid() != self.process:  # into a log
                write_atomically(self.folder / f"{job.number}.said", json.dumps(line).encode())

        turn = alone_on_its_cores(lambda: say("waiting for another sweep's point on these cores."))
        with nullcontext() if job.config.get("executor") == "sim" else turn:
            resume = Resume(self.store, self.folder, self.start)
            obtained = resume.reuse_or_run(job, request_progress(console, heading), say)
            content = to_json(obtained.record)
            record = from_json(content)  # as it is stored, with null for NaN
            if obtained.cause is not None:
                self._hand_to_terminal(record["point"], obtained.cause)
            write_atomically(self.folder / f"{job.number}.point", content)
            if self._table_age_s() > REBUILD_EVERY_S + REBUILD_EVERY_S_PER_POINT * job.number:
                self.write_table_so_far()

            console.print(point_line(heading, record, obtained.reused))
            if record["status"] == "ok":
                track_point(self.store, record, job.label, console)
                draw_point(self.store, PointResult.from_record(record), job.label, console)

    def write_table_so_far(self) -> None:
        """Until the launch has finished, the rows that it found stay, if they compare with it."""
        records = self._records()
        if not records:
            return
        found = [record for record in map(self.store.load, self.earlier) if record]
        comparable = split_versions(records + found)[0]
        write_table(self.store.root / "results.csv", build_table(comparable))

    def finish(self) -> list[str]:
        """Writes, draws and prints the results. Returns why points failed."""
        console = make_console()
        records = self._records()
        results = build_table(records)
        axes = swept_axes(records)
        for path in sorted(self.folder.glob("*.said"), key=lambda path: int(path.stem)):
            console.print(json.loads(path.read_bytes()))
        if records:
            plots = any(record["config"].get("plots") for record in records)
            show_points(self.store, records, self.store.root, plots, console)
        if any(result.ran for result in results):  # else the command was wrong, and is not logged
            for record, result in zip(records, results, strict=True):
                track_point(self.store, record, result.describe(axes), console)
            track_sweep(self.store, records, results, axes, console)
            print_sync_command(console, self.store.root)
        for path in self.folder.glob("*.cause"):
            self.causes[path.stem] = json.loads(path.read_bytes())
        shutil.rmtree(self.folder, ignore_errors=True)
        return explain_failures(results, axes, self.causes)

    def _hand_to_terminal(self, point: str, cause: str) -> None:
        """A worker's own output may be a log, so its cause waits in the launch's private folder."""
        if os.getpid() == self.process:
            self.causes[point] = cause
        else:
            write_atomically(self.folder / f"{point}.cause", json.dumps(cause).encode())

    def _table_age_s(self) -> float:
        table = self.store.root / "results.csv"
        return time.time() - table.stat().st_mtime if table.exists() else math.inf

    def _records(self) -> list[PointRecord]:
        """This launch's points, in the grid's order. The folder's other points stay out."""
        jobs = sorted(self.folder.glob("*.point"), key=lambda path: int(path.stem))
        return [from_json(job.read_bytes()) for job in jobs]


@contextmanager
def open_launch(output_dir: Path, launcher: str) -> Iterator[Launch]:
    start = Start.now()
    store = Store(output_dir)
    with using_folder(output_dir) as launches:
        _mention_released_points(store)
        folder = launches / uuid.uuid4().hex[:12]
        # A cluster's jobs outlive the command, and need the folder. The next launch removes it.
        on_cluster = launcher == "submitit_slurm"
        with nullcontext() if on_cluster else reaping(folder, has_workers=launcher != "basic"):
            folder.mkdir(mode=0o700)
            yield Launch(store, folder, earlier=store.in_table(), start=start)


@contextmanager
def using_folder(output_dir: Path) -> Iterator[Path]:
    """Keep other commands out meanwhile, and clear what one has left. Yield the launches' place."""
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


def _mention_released_points(store: Store) -> None:
    if any("inputs" not in record for record in store.starting_with("")):
        print(
            "This folder has points from a release that did not record its code, so none of them "
            "is reused. They are kept, and batchline-report shows them.",
            flush=True,
        )
