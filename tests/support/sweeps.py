"""Runs the sweep command in this process."""

import csv
import json
import sys
from pathlib import Path
from unittest.mock import patch

from batchline_lab.cli import main

ROOT = Path(__file__).parents[2]
COMMAND = (sys.executable, str(ROOT / "experiments/sweep.py"))
QUIET = ("wandb.mode=disabled", "plots=false")
SIMULATED = ("study=single", "executor=sim", "model=llama3-8b", *QUIET)


def sweep(folder, *overrides):
    with patch.object(sys, "argv", ["batchline-sweep", f"output_dir={folder}", *overrides]):
        return main()


def table(folder, name="results.csv"):
    with (Path(folder) / name).open(newline="") as file:
        return list(csv.DictReader(file))


def column(folder, name):
    return [row[name] for row in table(folder)]


def stored_points(folder):
    """Each row's point.json, in the table's order."""
    paths = [Path(folder, "points", point, "point.json") for point in column(folder, "point")]
    return [json.loads(path.read_bytes()) for path in paths]
