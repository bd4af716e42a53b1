"""A stage of the GPU suite: where it runs, the JSON file of its results, and its peers' turns."""

import json
import os
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from batchline_kernels.gpu.tuning_table import TuningTable, load_tuning_table, save_tuning_table
from gpu_stages import stage_command
from harness.timing import Call, Stopwatch
from micro.problems import Size

TUNING_FILE = "tuning_table.json"


class Record(Protocol):
    """Any NamedTuple. Its fields become the keys of a row in the file."""

    def _asdict(self) -> Mapping[str, object]: ...


class Failure(NamedTuple):
    error: str


class Stage:
    """Saves a stage's rows as they come, so that a crash loses only the measurement under way.

    The file is read before every row, so processes may take turns at adding to it.
    """

    def __init__(self, name: str, folder: Path, rehearse: bool, deadline: float) -> None:
        self.name = name
        self.folder = folder
        self.rehearse = rehearse
        self.size: Size = "toy" if rehearse else "gpu"
        self.device = torch.device("cpu" if rehearse else "cuda")
        self.device_name = "CPU rehearsal" if rehearse else torch.cuda.get_device_name()
        self.failed = False
        self.path = folder / f"{name}.json"
        self._deadline = deadline  # by time.time()

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.time())

    def rows(self) -> list[Mapping[str, object]]:
        if not self.path.exists():
            return []
        return list(json.loads(self.path.read_text())["rows"])

    def tuning_table(self) -> TuningTable:
        """Return the table that stages have made so far on this model of GPU."""
        path = self.folder / TUNING_FILE
        if path.exists() and (table := load_tuning_table(path)).device == self.device_name:
            return table
        return TuningTable(self.device_name, tiles={})

    def save_tuning(self, table: TuningTable) -> None:
        save_tuning_table(self.folder / TUNING_FILE, table)

    def time(self, call: Call) -> float:
        stopwatch = Stopwatch(self.device)
        return stopwatch.time(call) if self.rehearse else stopwatch.median(call, rounds=15)

    def save(self, *records: Record) -> None:
        """Save one row, with the fields of all the records."""
        row: dict[str, object] = {}
        for record in records:
            row.update(record._asdict())
        self._append(row)

    @contextmanager
    def measuring(self, labels: Record, required: bool) -> Iterator[Callable[[Record], None]]:
        """Save the labels with the figures handed to the yielded function, or with an error.

        Only the error of a `required` measurement fails the stage.
        """
        row = dict(labels._asdict())
        try:
            yield lambda figures: row.update(figures._asdict())
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {str(error)[:300]}"
            if required:
                traceback.print_exc()
                self.failed = True
        self._append(row)

    def run_peer(self, name: str, package: str, share: float, **variables: str) -> Failure:
        """Give a peer a share of the time left, and return the reason for any rows that it omits.

        It has a process of its own, so that its compiling or its crash costs only its turn.
        """
        if find_spec(package) is None:
            return Failure(f"Unavailable: {package} is not installed")
        torch.cuda.empty_cache()
        seconds = share * self.seconds_left()
        command = stage_command(self.name, self.folder, self.rehearse, seconds)
        try:
            turn = [*command, "--peer", name]
            status = subprocess.run(turn, env=os.environ | variables, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return Failure(f"TimeoutExpired: its turn of {seconds:.0f} s ran out")
        return Failure(f"its process ended with status {status}")

    def _append(self, row: Mapping[str, object]) -> None:
        print(row)
        content = {
            "format_version": 1,
            "device": self.device_name,
            "is_timing": not self.rehearse,
            "rows": [*self.rows(), row],
        }
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self.path)
