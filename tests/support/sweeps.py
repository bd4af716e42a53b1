"""Runs the sweep command in this process."""

import csv
import sys
from pathlib import Path
from unittest.mock import patch

from batchline_lab.cli import main

ROOT = Path(__file__).parents[2]
QUIET = ("wandb.mode=disabled", "plots=false")
SIMULATED = ("study=single", "executor=sim", "model=llama3-8b", *QUIET)


def sweep(folder, *overrides):
    with patch.object(sys, "argv", ["batchline-sweep", f"output_dir={folder}", *overrides]):
        return main()


def table(folder, name="results.csv"):
    with (Path(folder) / name).open(newline="") as file:
        return list(csv.DictReader(file))
