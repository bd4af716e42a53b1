"""Reads the published tables that docs/data.md lists, as typed records."""

import csv
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

Record = TypeVar("Record")
RTX4090_FOLDER = "gpu/replay/RTX4090_llama31_8b"


def read_records(path: Path, kind: type[Record]) -> list[Record]:
    """An empty cell counts as absent, and columns that `kind` does not name are ignored."""
    adapter = TypeAdapter(kind)
    records = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        for cells in reader:
            filled = {column: cell for column, cell in cells.items() if cell}
            try:
                records.append(adapter.validate_python(filled))
            except ValidationError as error:
                raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return records
