"""One launch of a sweep. Its jobs may run in other processes, so they meet only through files."""

import shutil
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
from batchline_lab.sweep.publish import draw_point, draw_sweep, track_point
from batchline_lab.sweep.resume import reuse_or_run


@dataclass(frozen=True)
class Launch:
    store: Store
    folder: Path  # holds the record of each finished job

    def run_job(self, job: Job) -> None:
        console = make_console()
        heading = f"[{job.number + 1}/{job.total}] {job.label}".strip()
        progress = request_progress(console, heading)
        obtained = reuse_or_run(self.store, job.config, progress, self.folder)
        content = to_json(obtained.record)
        write_atomically(self.folder / f"{job.number}.point", content)
        # The table is rebuilt from every point so far, so a long sweep does it a hundred times.
        if job.number % (job.total // 100 + 1) == 0:
            write_table(self.store.root / "results.csv", build_table(self._records()))

        record = from_json(content)  # as it is stored, with null for NaN
        console.print(point_line(heading, record, obtained.reused))
        if record["status"] == "ok":
            track_point(self.store, record, job.label, console)
            draw_point(self.store, PointResult.from_record(record), console)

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
            notes = [note for record in records for note in record["notes"]]
            print_summary(console, results, axes, notes, self.store.root)
        shutil.rmtree(self.folder, ignore_errors=True)
        return explain_failures(results, axes)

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
        yield Launch(Store(output_dir), folder)
