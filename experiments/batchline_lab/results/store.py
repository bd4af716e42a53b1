"""A sweep's files. Each appears whole or not at all. docs/results.md describes the format."""

import csv
import hashlib
import io
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchline.checks import SettingError
from batchline_lab.measure.records import Columns
from batchline_lab.measure.replay import Run

RESULTS_FORMAT_VERSION = 1
UNFINISHED = ".unfinished-"
Record = dict[str, Any]  # the content of a point.json


def point_id(identity: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[
        :12
    ]


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return value


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    header = list({name: None for row in rows for name in row})
    write_csv(path, header, ([row.get(name) for name in header] for row in rows))


def _plain(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


class Store:
    def __init__(self, output_dir: Path) -> None:
        self.root = output_dir

    def folder(self, point: str) -> Path:
        return self.root / "points" / point

    def save(self, record: Record, run: Run | None) -> Record:
        """point.json is written last: a folder without one holds no result."""
        folder = self.folder(record["point"])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if run is not None:
            write_csv(
                folder / "requests.csv",
                run.requests,
                zip(*(x.tolist() for x in run.requests.values()), strict=True),
            )
            for name, columns in (("steps", run.steps), ("slots", run.slots)):
                archive = io.BytesIO()
                np.savez_compressed(archive, **columns)  # type: ignore[arg-type]
                write_atomically(folder / f"{name}.npz", archive.getvalue())
        return self.save_record(record)

    def save_record(self, record: Record) -> Record:
        stored: Record = _plain({"format_version": RESULTS_FORMAT_VERSION} | record)
        write_atomically(
            self.folder(record["point"]) / "point.json", json.dumps(stored, indent=1).encode()
        )
        return stored

    def load(self, point: str) -> Record | None:
        path = self.folder(point) / "point.json"
        try:
            record: Record = json.loads(path.read_bytes())
            version = record["format_version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # absent or damaged, so the point runs again
        if version != RESULTS_FORMAT_VERSION:
            raise SettingError(
                f"output_dir holds results of format {version}, which need a newer Batchline: {path}"
            )
        return record

    def columns(self, point: str, name: str) -> Columns:
        with np.load(self.folder(point) / f"{name}.npz") as archive:
            return dict(archive)

    def remove_unfinished(self) -> None:
        for draft in self.root.glob(f"{UNFINISHED}*"):
            draft.unlink()
