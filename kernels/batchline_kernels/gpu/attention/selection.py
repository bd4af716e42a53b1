"""Sparse decode: each KV head of a sequence attends to its own selection of the blocks.

The selected blocks are laid end to end, and the planner and the loop take them for the sequence.
So work is split by what is read. Only the mask and the scores need a key's true position.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.options import UNBOUNDED


class Selection(NamedTuple):
    block_table: Tensor  # (seqs, KV heads, n): the selected blocks' ids
    positions: Tensor  # the same: their places in the sequence, and then -1 for those skipped
    lengths: Tensor  # (seqs,): the keys in the selected blocks, of the head that has the most
    window: int


class SelectedKeys(NamedTuple):
    """One program's selection. Of the keys in those blocks, it sees those in [start, end)."""

    positions: tl.tensor  # the address of its row
    start: tl.tensor
    end: tl.tensor


def select_blocks(
    selected: Tensor, block_table: Tensor, kv_lens: Tensor, block_size: int, window: int | None
) -> Selection:
    """Put each list in order, without the blocks past its sequence's end. Nothing waits."""
    in_use = (selected >= 0) & (selected * block_size < kv_lens[:, None, None])
    positions = selected.int().where(in_use, -1).sort(descending=True).values
    if block_table.shape[1] == 0:  # then nothing is in use
        block_table = block_table.new_zeros(len(block_table), 1)
    ids = block_table.gather(1, positions.clamp(min=0).flatten(1).long())
    lengths = in_use.sum(-1, dtype=torch.int32).amax(-1) * block_size
    return Selection(
        ids.view_as(positions), positions.contiguous(), lengths, min(window or UNBOUNDED, UNBOUNDED)
    )


@triton.jit
def find_selection(selection, seq, kv_head, kv_len, width, S: tl.constexpr):
    """Return a program's row of block ids, and its `SelectedKeys`."""
    row = (seq.to(tl.int64) * S.KV_HEADS + kv_head) * width
    start = tl.maximum(kv_len - selection.window, 0)
    return selection.block_table + row, SelectedKeys(selection.positions + row, start, kv_len)


@triton.jit
def selected_positions(selected, key, live, S: tl.constexpr):
    """Return the true positions of keys that count through the selection, and which are seen."""
    block = tl.load(selected.positions + key // S.BLOCK_SIZE, mask=live, other=-1)
    position = block * S.BLOCK_SIZE + key % S.BLOCK_SIZE
    return position, (position >= selected.start) & (position < selected.end)
