import csv
import shutil

import pytest

import committed_tables
from support.sweeps import table


@pytest.fixture
def rewrite_table(tmp_path, monkeypatch):
    """Points the paper at a copy of its tables, and gives a function that changes one's rows."""
    tables = shutil.copytree(committed_tables.TABLES, tmp_path / "tables")
    monkeypatch.setattr(committed_tables, "TABLES", tables)

    def rewrite(name, change):
        rows = change(table(tables, f"{name}.csv"))
        with (tables / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, fieldnames=rows[0])
            writer.writeheader()
            writer.writerows(rows)

    return rewrite
