"""Cuts a batch's attention into tasks, from its lengths alone. Layers with one window share it.

A sequence with few queries is bound by reading its keys, so those are cut into KV splits, for
`decode.py`. One with many is cut into tiles of queries, for `prefill.py`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from batchline_kernels.cpu.kernel import Kind, Operand, Table, Variable, helper
from batchline_kernels.options import UNBOUNDED

DECODE_TOKENS = 16  # the most queries of one sequence that go over a KV split together
ROW_BLOCK = 4  # (token, query head) pairs that share each load of a key or a value, in decode
BLOCK_M = 128  # such pairs of one KV head in a prefill tile
# KV splits are cut at fixed positions, so that a query's result does not depend on its batch, on
# the block size, on the threads or on the queries beside it. Early ones are short, for the threads
# to share a short context.
SPLIT_KEYS = 512
EARLY_CUTS = (128, 256)
STATISTICS = 16  # floats after each row of a partial result: row_max, row_sum and padding


class Chunk(NamedTuple):
    """One sequence's queries."""

    token: int  # the index of its first query in the packed stream
    q_len: int
    kv_len: int
    blocks: int  # where its blocks start in the flat table
    is_tree: int


class DecodeTile(NamedTuple):
    """Up to DECODE_TOKENS queries of a chunk, which go over the same KV splits."""

    chunk: int
    first: int  # the index of its first query in the chunk
    tokens: int
    rows: int  # for each KV head, padded to whole row blocks
    first_split: int
    end_split: int


class KvSplit(NamedTuple):
    """A range of a decode tile's keys, which gives one partial result."""

    tile: int
    start: int
    end: int
    partial: int  # where its result, (KV heads, rows, value_dim + STATISTICS), is in `partials`
    work_before: int  # rows * keys, summed over the earlier splits
    work_after: int


class PrefillTile(NamedTuple):
    """Up to BLOCK_M rows of a long chunk. There is a task for it in each KV head."""

    chunk: int
    first_row: int


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int
    value_dim: int


class Mask(NamedTuple):
    """A query sees the keys in (position - window, position + lookahead]."""

    window: int
    lookahead: int

    @classmethod
    def of(cls, *, window: int | None, lookahead: int | None) -> "Mask":
        """Return the mask for two limits, where None stands for no limit."""
        return cls._make(UNBOUNDED if n is None else min(n, UNBOUNDED) for n in (window, lookahead))


class Plan(NamedTuple):
    """A batch's tasks as tables that the kernels read, or variables that stand for them."""

    chunks: Operand
    decode_tiles: Operand
    splits: Operand
    prefill_tiles: Operand
    partials: Operand
    decode_tile_count: int | Variable
    split_count: int | Variable
    prefill_tasks: int | Variable


def variable_plan() -> Plan:
    """Return a plan of variables, for a recording that is given a new plan each step."""
    kinds: list[Kind] = [Chunk, DecodeTile, KvSplit, PrefillTile, torch.float32, int, int, int]
    return Plan._make(map(Variable, kinds))


def list_chunks(
    offsets: Sequence[int],
    kv_lens: Sequence[int],
    table_starts: Sequence[int],
    parents: Sequence[int] | None = None,
) -> list[Chunk]:
    chunks = []
    for seq, (start, end) in enumerate(pairwise(offsets)):
        chain = range(-1, end - start - 1)
        is_tree = parents is not None and list(parents[start:end]) != list(chain)
        chunks.append(Chunk(start, end - start, kv_lens[seq], table_starts[seq], int(is_tree)))
    return chunks


def make_plan(chunks: Sequence[Chunk], heads: Heads, mask: Mask) -> Plan:
    group = heads.queries // heads.kv
    prefill_tiles: list[PrefillTile] = []
    decode_tiles: list[DecodeTile] = []
    splits: list[tuple[int, ...]] = []  # laid out as `KvSplit`, whose constructor is slow
    work = 0
    partial = 0
    for index, chunk in enumerate(chunks):
        if chunk.q_len > DECODE_TOKENS and not chunk.is_tree:
            first_rows = range(0, chunk.q_len * group, BLOCK_M)
            prefill_tiles += (PrefillTile(index, row) for row in first_rows)
            continue
        for first in range(0, chunk.q_len, DECODE_TOKENS):
            tokens = min(DECODE_TOKENS, chunk.q_len - first)
            rows = -(-tokens * group // ROW_BLOCK) * ROW_BLOCK
            partial_size = heads.kv * rows * (heads.value_dim + STATISTICS)
            first_split = len(splits)
            for start, end in pairwise(_split_bounds(chunk, first, tokens, mask)):
                work_after = work + rows * (end - start)
                splits.append((len(decode_tiles), start, end, partial, work, work_after))
                work = work_after
                partial += partial_size
            decode_tiles.append(DecodeTile(index, first, tokens, rows, first_split, len(splits)))
    return Plan(
        chunks=Table(Chunk, chunks),
        decode_tiles=Table(DecodeTile, decode_tiles),
        splits=Table(KvSplit, splits),
        # The latest tiles see the most keys, so they start first.
        prefill_tiles=Table(PrefillTile, prefill_tiles[::-1]),
        partials=torch.empty(partial, dtype=torch.float32),
        decode_tile_count=len(decode_tiles),
        split_count=len(splits),
        prefill_tasks=len(prefill_tiles) * heads.kv,
    )


def _split_bounds(chunk: Chunk, first: int, tokens: int, mask: Mask) -> list[int]:
    """Return where each of a decode tile's KV splits starts, and where the last ends."""
    cached = chunk.kv_len - chunk.q_len
    earliest = cached if chunk.is_tree else cached + first  # any token of a tree may be a root
    start = max(0, earliest + 1 - mask.window)
    last = min(chunk.kv_len, cached + first + tokens + mask.lookahead)
    if start >= last:
        return []
    early = [cut for cut in EARLY_CUTS if start < cut < last]
    return [start, *early, *range((start // SPLIT_KEYS + 1) * SPLIT_KEYS, last, SPLIT_KEYS), last]


@helper
def fill_slots(slots, count, blocks, block_size, first, start, end):
    """Find the cache slots of `count` keys from `first` on, with each clamped to [start, end)."""
    block = max(first, start) // block_size
    offset = max(first, start) - block * block_size
    for index in range(count):
        slots[index] = blocks[block] * block_size + offset
        if start <= first + index < end - 1:
            offset += 1
            if offset == block_size:
                block += 1
                offset = 0
