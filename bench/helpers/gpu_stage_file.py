"""A stage of the GPU suite: where it runs, and the JSON file of its results."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch

from helpers.microbench import Call, Stopwatch
from helpers.problems import Size


class Record(Protocol):
    """A NamedTuple. Its fields become the keys of a row in the file."""

    def _asdict(self) -> Mapping[str, object]: ...


class Stage:
    """The file is rewritten after every row, so a crash loses only the measurement under way."""

    def __init__(self, name: str, folder: Path, rehearse: bool) -> None:
        self.folder = folder
        self.rehearse = rehearse
        self.size: Size = "toy" if rehearse else "gpu"
        self.device = torch.device("cpu" if rehearse else "cuda")
        self.device_name = "CPU rehearsal" if rehearse else torch.cuda.get_device_name()
        self.failed = False
        self._path = folder / f"{name}.json"
        self._rows: list[Mapping[str, object]] = []

    def time(self, call: Call) -> float:
        return Stopwatch(self.device).median(call, rounds=1 if self.rehearse else 15)

    def save(self, record: Record) -> None:
        self._append(record._asdict())

    @contextmanager
    def measuring(self, labels: Record, required: bool) -> Iterator[Callable[[Record], None]]:
        """Saves the labels with the figures handed to the yielded function, or with an error.

        Only the error of a `required` measurement fails the stage.
        """
        row = dict(labels._asdict())
        try:
            yield lambda figures: row.update(figures._asdict())
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {str(error)[:300]}"
            self.failed |= required
        self._append(row)

    def _append(self, row: Mapping[str, object]) -> None:
        print(row)
        self._rows.append(row)
        content = {
            "format_version": 1,
            "device": self.device_name,
            "is_timing": not self.rehearse,
            "rows": self._rows,
        }
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self._path)
