"""Each request's blocks, kept on the device from step to step. Only changed entries are sent."""

from collections.abc import Sequence
from itertools import compress, count
from operator import is_not
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Blocks = tuple[int, ...]
Integers = NDArray[np.int64]


class TableUpdate(NamedTuple):
    rows: Integers  # each request's
    indices: Integers  # of the changed entries, in the flattened table
    blocks: Integers  # their new values


class LastRows(NamedTuple):
    """The last step's requests and their table rows, which most steps can reuse."""

    request_ids: Sequence[int]
    rows: list[int]
    array: Integers


class BlockTables:
    """A growing block table, in which a request keeps its row until another needs it."""

    def __init__(self, device: torch.device) -> None:
        self.on_host = np.zeros((0, 0), np.int32)
        self._on_device = torch.zeros((0, 0), dtype=torch.int32, device=device)
        self._row_of: dict[int, int] = {}  # by request id
        self._held: list[Blocks] = []  # by row
        self._last = LastRows((), [], integers([]))
        self._in_step = True  # the device has every change

    def update(self, request_ids: Sequence[int], blocks: Sequence[Blocks]) -> TableUpdate:
        """Change the host's copy, and return the changes, which `apply` makes on the device."""
        if not self._in_step:  # the last step was interrupted
            self._held = [()] * len(self._held)
            self._last = LastRows((), [], integers([]))
        self._in_step = False
        self._grow(rows=len(request_ids), width=max(map(len, blocks)))
        if request_ids != self._last.request_ids:
            rows = self._rows_for(request_ids)
            self._last = LastRows(request_ids, rows, integers(rows))
        rows = self._last.rows

        indices: list[int] = []
        values: list[int] = []
        width = self.on_host.shape[1]
        # A request's blocks are one tuple until they change, so most rows cost one comparison.
        for index in compress(count(), map(is_not, blocks, map(self._held.__getitem__, rows))):
            row = rows[index]
            old = self._held[row]
            new = blocks[index]
            kept = len(old) if new[: len(old)] == old else 0
            indices += range(row * width + kept, row * width + len(new))
            values += new[kept:]
            self._held[row] = new
        update = TableUpdate(self._last.array, integers(indices), integers(values))
        self.on_host.put(update.indices, update.blocks)
        return update

    def apply(self, indices: Tensor, blocks: Tensor) -> None:
        if indices.numel():
            self._on_device.view(-1).index_put_((indices,), blocks)
        self._in_step = True

    def gather(self, rows: Tensor, columns: slice) -> Tensor:
        """Return a copy of these rows. Entries past a request's last block are stale."""
        return self._on_device[:, columns].index_select(0, rows)

    def _rows_for(self, request_ids: Sequence[int]) -> list[int]:
        present = set(request_ids)
        if len(present) < len(request_ids):
            raise ValueError("a plan has two spans with one request id")
        if newcomers := present - self._row_of.keys():
            if len(self._row_of) + len(newcomers) > len(self._held):
                self._row_of = {each: row for each, row in self._row_of.items() if each in present}
            unused = set(range(len(self._held))).difference(self._row_of.values())
            self._row_of.update(zip(newcomers, unused, strict=False))
        return list(map(self._row_of.__getitem__, request_ids))

    def _grow(self, rows: int, width: int) -> None:
        had_rows, had_width = self.on_host.shape
        if rows <= had_rows and width <= had_width:
            return
        self._resize(
            rows=2 * rows if rows > had_rows else had_rows,
            width=2 * width if width > had_width else had_width,
        )

    def _resize(self, rows: int, width: int) -> None:
        """Start an empty table. The host's copy goes last, since its shape says when to grow."""
        self._held = [()] * rows
        self._on_device = self._on_device.new_zeros((rows, width))
        self.on_host = np.zeros((rows, width), np.int32)


def integers(values: Sequence[int]) -> Integers:
    return np.fromiter(values, np.int64, len(values))
