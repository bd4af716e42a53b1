"""Reads the committed tables of results."""

import csv
import json
import math
from pathlib import Path
from typing import Any

TABLES = Path(__file__).with_name("tables")
Row = dict[str, Any]


def _value(cell: str) -> Any:
    try:
        return float(cell) if cell else math.inf  # an empty setting is null: no limit
    except ValueError:
        return {"True": True, "False": False}.get(cell, cell)


def read(table: str, **wanted: Any) -> list[Row]:
    """The rows with these values. Workload settings go by their short names."""
    with (TABLES / f"{table}.csv").open(newline="") as file:
        rows = [
            {name.removeprefix("workload."): _value(cell) for name, cell in row.items()}
            for row in csv.DictReader(file)
        ]
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def one(table: str, **wanted: Any) -> Row:
    (row,) = read(table, **wanted)
    return row


def tuned(table: str, **wanted: Any) -> Row:
    """The best of the settings that were tried, by throughput. Baselines get the same search as our policy."""
    return max(read(table, **wanted), key=lambda row: row["output_throughput"])


def levels(table: str, name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in read(table)))


def findings(table: str) -> dict[str, float]:
    return {row["name"]: row["value"] for row in read(table)}


def gpu_microbenchmarks() -> dict[str, Any] | None:
    """What bench/gpu_suite.py measured, if that has been committed. A rehearsal does not count."""
    path = TABLES / "gpu/microbenchmarks.json"
    content: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    return content if content.get("is_timing") else None
