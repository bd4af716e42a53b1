"""Writes files so that each appears whole or not at all."""

import csv
import io
import math
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

UNFINISHED = ".unfinished-"
FORMULA_OPENINGS = ("=", "+", "-", "@")


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def remove_unfinished(folder: Path) -> None:
    for draft in folder.glob(f"{UNFINISHED}*"):
        draft.unlink()


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """The columns are the rows' keys, in order of first appearance."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, (map(row.get, header) for row in rows))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_OPENINGS):
        return f"'{value}"  # a spreadsheet would run it
    return value
