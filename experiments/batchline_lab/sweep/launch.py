"""One launch of a sweep. Its jobs may run in other processes, so they meet only through files."""

import csv
import math
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from batchline.checks import SettingError
from batchline_lab.results.axes import swept_axes
from batchline_lab.results.files import remove_unfinished, write_atomically
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.progress import make_console, point_line, request_progress
from batchline_lab.results.record import PointRecord, from_json, to_json
from batchline_lab.results.report import explain_failures, print_summary
from batchline_lab.results.store import Store
from batchline_lab.results.table import build_table, write_table
from batchline_lab.sweep.grid import Job
from batchline_lab.sweep.publish import (
    draw_point,
    draw_sweep,
    report_sweep,
    track_point,
    track_sweep,
)
from batchline_lab.sweep.resume import reuse_or_run

# While a sweep runs its table is rebuilt this seldom, which keeps that a small share of the time.
REBUILD_EVERY_S = 1.0
REBUILD_EVERY_S_PER_POINT = 0.03


@dataclass(frozen=True)
class Launch:
    store: Store
    folder: Path  # holds the record of each finished job
    earlier: tuple[str, ...]  # the points of the table that it found

    def run_job(self, job: Job) -> None:
        console = make_console()
        heading = f"[{job.number + 1}/{job.total}] {job.label}".strip()
        progress = request_progress(console, heading)
        obtained = reuse_or_run(self.store, job.config, progress, self.folder)
        content = to_json(obtained.record)
        write_atomically(self.folder / f"{job.number}.point", content)
        if self._table_age_s() > REBUILD_EVERY_S + REBUILD_EVERY_S_PER_POINT * job.number:
            self.write_table_so_far()

        record = from_json(content)  # as it is stored, with null for NaN
        console.print(point_line(heading, record, obtained.reused))
        if record["status"] == "ok":
            track_point(self.store, record, job.label, console)
            draw_point(self.store, PointResult.from_record(record), job.label, console)

    def write_table_so_far(self) -> None:
        """Until the launch has finished, the rows that it found stay, after its own."""
        records = self._records()
        reached = {record["point"] for record in records}
        found = [self.store.load(point) for point in self.earlier if point not in reached]
        if records:
            results = build_table(records + [record for record in found if record])
            write_table(self.store.root / "results.csv", results)

    def finish(self) -> list[str]:
        """Writes, draws and prints the results. Returns why points failed."""
        console = make_console()
        records = self._records()
        results = build_table(records)
        axes = swept_axes(records)
        if results:
            write_table(self.store.root / "results.csv", results)
        draw_sweep(self.store, results, axes, console)
        if any(result.ran for result in results):  # else the command was wrong, and is not logged
            for record, result in zip(records, results, strict=True):
                if not result.ran:
                    track_point(self.store, record, result.describe(axes), console)
            report = report_sweep(self.store, records, results, axes, console)
            track_sweep(self.store, records, results, axes, console)
            notes = [note for record in records for note in record["notes"]]
            print_summary(console, results, axes, notes, self.store.root)
            if report:
                console.print(f"Report: {report}")
        shutil.rmtree(self.folder, ignore_errors=True)
        return explain_failures(results, axes)

    def _table_age_s(self) -> float:
        table = self.store.root / "results.csv"
        return time.time() - table.stat().st_mtime if table.exists() else math.inf

    def _records(self) -> list[PointRecord]:
        """This launch's points, in the grid's order. The folder's other points stay out."""
        jobs = sorted(self.folder.glob("*.point"), key=lambda path: int(path.stem))
        return [from_json(job.read_bytes()) for job in jobs]


@contextmanager
def open_launch(output_dir: Path) -> Iterator[Launch]:
    """Keeps other sweeps out of the folder meanwhile."""
    launches = output_dir / ".launches"
    folder = launches / uuid.uuid4().hex[:12]
    try:
        folder.mkdir(parents=True)
        lock = FileLock(launches / "lock").acquire(timeout=0)
    except Timeout:
        raise SettingError(f"output_dir={output_dir} is in use by another sweep") from None
    except OSError as error:
        raise SettingError(f"output_dir={output_dir} cannot be written: {error.strerror}") from None
    with lock:
        remove_unfinished(output_dir)
        yield Launch(Store(output_dir), folder, earlier=_points_in(output_dir / "results.csv"))


def _points_in(table: Path) -> tuple[str, ...]:
    """None if it is absent, or was saved by another program as something else."""
    try:
        with table.open(newline="", encoding="utf-8") as file:
            points = [row.get("point") or "" for row in csv.DictReader(file)]
    except (OSError, ValueError, csv.Error):
        return ()
    return tuple(point for point in points if point.isalnum())
