"""The points in an output folder."""

import csv
import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from batchline.checks import SettingError
from batchline_lab.measure.records import Columns
from batchline_lab.measure.replay import Run
from batchline_lab.results.failures import without_quoted_content
from batchline_lab.results.files import write_atomically, write_csv
from batchline_lab.results.record import RESULTS_FORMAT_VERSION, PointRecord, from_json, to_json


class Store:
    def __init__(self, output_dir: Path) -> None:
        self.root = output_dir

    def folder(self, point: str) -> Path:
        return self.root / "points" / point

    def save(self, record: PointRecord, run: Run | None = None) -> None:
        """point.json is written last: a folder without one holds no result."""
        folder = self.folder(record["point"])
        self.remove(record["point"])
        folder.mkdir(parents=True)
        if run is not None:
            columns = [column.tolist() for column in run.requests.values()]
            write_csv(folder / "requests.csv", run.requests, zip(*columns, strict=True))
            _write_archive(folder / "steps.npz", run.steps)
            _write_archive(folder / "slots.npz", run.slots)
            _write_archive(folder / "batches.npz", run.batches)
        self.save_record(record)

    def save_record(self, record: PointRecord) -> None:
        write_atomically(self.folder(record["point"]) / "point.json", to_json(record))

    def remove(self, point: str) -> None:
        shutil.rmtree(self.folder(point), ignore_errors=True)

    def load(self, point: str) -> PointRecord | None:
        path = self.folder(point) / "point.json"
        try:
            record = from_json(path.read_bytes())
            version = record["format_version"]
            if version == RESULTS_FORMAT_VERSION:
                return without_quoted_content(record) | {"point": point}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # absent or damaged, so the point runs again
        raise SettingError(
            f"output_dir holds results of format {version}, which need a newer Batchline: {path}"
        )

    def starting_with(self, prefix: str) -> Iterator[PointRecord]:
        """Yield the points whose ids begin so, and are not damaged."""
        for folder in sorted(self.root.glob(f"points/{prefix}*/")):
            if record := self.load(folder.name):
                yield record

    def in_table(self) -> list[str]:
        """Return the ids in results.csv: none if another program saved it as something else."""
        try:
            with (self.root / "results.csv").open(newline="", encoding="utf-8-sig") as file:
                points = [row.get("point") or "" for row in csv.DictReader(file)]
        except (OSError, ValueError, csv.Error):
            return []
        return [point for point in points if point.isalnum()]

    def is_whole(self, record: PointRecord) -> bool:
        """Whether a point that ran still has all of its records."""
        folder = self.folder(record["point"])
        first_run = record["repeats"][0]
        try:
            for name in ("steps", "slots"):
                with zipfile.ZipFile(folder / f"{name}.npz") as archive:
                    if archive.testzip():
                        return False
            with (folder / "requests.csv").open(newline="", encoding="utf-8") as file:
                header, *rows = csv.reader(file, strict=True)
        except (OSError, ValueError, csv.Error, zipfile.BadZipFile, zlib.error):
            return False
        requests = (first_run["completed"] or 0) + (first_run["failed"] or 0)
        return len(rows) == requests and len(rows[-1]) == len(header)

    def columns(self, point: str, name: str) -> Columns:
        with np.load(self.folder(point) / f"{name}.npz") as archive:
            return dict(archive)


def _write_archive(path: Path, columns: Columns) -> None:
    archive = io.BytesIO()
    np.savez_compressed(archive, **columns)  # type: ignore[arg-type]
    write_atomically(path, archive.getvalue())
