"""Split-KV: several programs share a query tile's keys, and their results are merged by LSE.

A call is three launches. `plan_splits_kernel` cuts the tiles by their true lengths, the attention
kernel runs a program for each KV split, and `merge_splits_kernel` joins the partial results. The
host knows upper bounds alone, so this suits a CUDA graph: it sizes the grid from them, and surplus
programs exit at once.
"""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Launch,
    find_tile,
    live_rows,
    output_row,
    store_output,
    store_vectors,
    unpack_rows,
)
from batchline_kernels.gpu.attention.online_softmax import tile_keys
from batchline_kernels.gpu.tiles import padded_dim

MAX_SPLITS = 64  # of `num_splits` and `batch_invariant`
INVARIANT_SPLIT_KEYS = 512
MIN_SPLIT_KEYS = 256
MIN_KEYS_PER_ROW = tl.constexpr(8)  # so a split's own traffic is at most an eighth of its keys'
MIN_OVER_OVERHEAD = tl.constexpr(8)  # the smallest split is this many times a split's fixed cost
# What the planner takes at a time.
TILES_AT_ONCE = tl.constexpr(64)
SPLITS_AT_ONCE = tl.constexpr(512)
CANDIDATES = tl.constexpr(64)


class SplitPlan(NamedTuple):
    """Which KV splits each query tile has, and where they leave their partial results."""

    cu_splits: Tensor  # (tiles + 1,): a running sum of the tiles' splits
    split_tiles: Tensor  # (splits,): each one's query tile
    partial_out: Tensor  # (splits, KV_HEADS, ROWS, VALUE_DIM)
    partial_lse: Tensor  # (splits, KV_HEADS, ROWS)
    ROWS: int  # a tl.constexpr: the most that a tile has live


class Lengths(NamedTuple):
    kv_lens: Tensor
    cu_seqlens_q: Tensor | None  # None for decode
    num_seqs: int
    num_tiles: int


class KVSplit(NamedTuple):
    """One program's share of a query tile's keys."""

    number: tl.tensor  # among all the call's splits
    tile: tl.tensor  # its query tile's number
    split_idx: tl.tensor  # among that tile's splits; past the last for a surplus program
    num_splits: tl.tensor


class SplitKind(NamedTuple):
    splits_per_sm: int  # the most that splitting may add
    partial_dtype: torch.dtype | None  # None for the queries'
    merge_splits: int
    merge_rows: int
    merge_warps: int


# A decode's partial results are few. A prefill's are a whole tile each, and in float32 they alone
# would be an eighth of the traffic.
PREFILL = SplitKind(
    splits_per_sm=4, partial_dtype=None, merge_splits=4, merge_rows=16, merge_warps=4
)
# Several warps would share out one row's splits, and sum them through shared memory, with bank
# conflicts. One warp sums them in its registers.
DECODE = SplitKind(
    splits_per_sm=8, partial_dtype=torch.float32, merge_splits=16, merge_rows=1, merge_warps=1
)


class SplitLimits(NamedTuple):
    min_keys: int  # of a split
    max_per_tile: int
    max_total: int
    by_work: bool  # otherwise each tile is cut by its own length alone


class SplitGrid(NamedTuple):
    programs: int
    num_tiles: int
    plan: SplitPlan | None = None  # None if no tile can be split
    merge: Callable[..., object] | None = None


def plan_splits(
    launch: Launch, kv_lens: Tensor, cu_seqlens_q: Tensor | None, table_width: int
) -> SplitGrid:
    """Launch the planner, if a tile can be split. `cu_seqlens_q` is None for decode.

    The plan and its scratch serve any number of layers in turn.
    """
    shape = launch.shape
    num_seqs = len(kv_lens)
    if cu_seqlens_q is None:
        kind, rows = DECODE, min(shape.BLOCK_M, shape.GROUP)
        num_tiles = num_seqs * ceil(shape.GROUP / shape.BLOCK_M)
    else:
        kind, rows = PREFILL, shape.BLOCK_M
        num_tiles = launch.prefill_tiles(num_seqs)
    mean_rows = min(rows, ceil(launch.tokens / num_seqs) * shape.GROUP)
    limits = _split_limits(launch, kind, num_tiles, mean_rows, table_width)
    programs = limits.max_total * shape.KV_HEADS
    if limits.max_per_tile == 1 and not launch.features.batch_invariant:
        return SplitGrid(programs, num_tiles)

    lengths = Lengths(kv_lens, cu_seqlens_q, num_seqs, num_tiles)
    plan, merge = allocate_plan(launch, kind, lengths, rows, limits.max_total)
    with torch.cuda.device_of(kv_lens):
        plan_splits_kernel[(1,)](
            cu_splits=plan.cu_splits,
            split_tiles=plan.split_tiles,
            **lengths._asdict(),
            min_size=ceil(limits.min_keys / shape.BLOCK_N),
            max_per_tile=limits.max_per_tile,
            max_total=limits.max_total,
            scoring=launch.operands.scoring._replace(score_mod=None),  # or it compiles for each
            SMS=launch.target.sms if limits.by_work else None,
            S=shape,
            num_warps=8,
            enable_fp_fusion=True,
        )
    return SplitGrid(programs, num_tiles, plan, merge)


def allocate_plan(
    launch: Launch, kind: SplitKind, lengths: Lengths, rows: int, max_splits: int
) -> tuple[SplitPlan, Callable[..., object]]:
    """Return a plan for a planner to fill in, and the launch that merges its partial results."""
    shape = launch.shape
    out = launch.operands.out
    partial_rows = (max_splits, shape.KV_HEADS, rows)
    plan = SplitPlan(
        cu_splits=out.new_empty(lengths.num_tiles + 1, dtype=torch.int32),
        split_tiles=out.new_empty(max_splits, dtype=torch.int32),
        partial_out=out.new_empty((*partial_rows, shape.VALUE_DIM), dtype=kind.partial_dtype),
        partial_lse=out.new_empty(partial_rows, dtype=torch.float32),
        ROWS=tl.constexpr(rows),
    )
    dims = padded_dim(shape.VALUE_DIM) if shape.VALUE_DIM <= 256 else 128  # what registers hold
    merge = partial(
        merge_splits_kernel[(max_splits * shape.KV_HEADS, ceil(shape.VALUE_DIM / dims))],
        cu_seqlens_q=lengths.cu_seqlens_q,
        num_seqs=lengths.num_seqs,
        num_tiles=lengths.num_tiles,
        plan=plan,
        MERGE_SPLITS=kind.merge_splits,
        MERGE_ROWS=kind.merge_rows,
        MERGE_DIMS=dims,
        S=shape,
        num_warps=kind.merge_warps,
        enable_fp_fusion=True,
    )
    return plan, merge


def _split_limits(
    launch: Launch, kind: SplitKind, num_tiles: int, mean_rows: int, table_width: int
) -> SplitLimits:
    def fixed(min_keys: int, wanted: int) -> SplitLimits:
        per_tile = min(max(wanted, 1), MAX_SPLITS)
        return SplitLimits(min_keys, per_tile, num_tiles * per_tile, by_work=False)

    features = launch.features
    if features.num_splits is not None:
        return fixed(min_keys=1, wanted=features.num_splits)
    longest = table_width * launch.block_size
    if features.window is not None:  # it may begin inside a tile of keys
        longest = min(longest, features.window + launch.shape.BLOCK_N)
    if features.batch_invariant:
        # The limit binds only at MAX_SPLITS, so the cuts follow the sequence's length alone.
        return fixed(INVARIANT_SPLIT_KEYS, wanted=ceil(longest / INVARIANT_SPLIT_KEYS))

    if features.host_kv_lens is not None:
        longest = min(longest, max(features.host_kv_lens, default=0))
    per_tile = 1
    if longest > MIN_KEYS_PER_ROW.value * mean_rows:  # the fullest tile has no fewer rows
        per_tile = ceil(longest / MIN_SPLIT_KEYS)
    added = ceil(kind.splits_per_sm * launch.target.sms / launch.shape.KV_HEADS)
    total = min(num_tiles + added, num_tiles * per_tile)
    return SplitLimits(MIN_SPLIT_KEYS, per_tile, total, by_work=True)


@triton.jit
def find_split(number, plan):
    """Return the `KVSplit` with this number. Without a plan, each tile is its own only split."""
    if plan is None:
        split = KVSplit(number, tile=number, split_idx=number * 0, num_splits=number * 0 + 1)
    else:
        tile = tl.load(plan.split_tiles + number)
        first = tl.load(plan.cu_splits + tile)
        past = tl.load(plan.cu_splits + tile + 1)
        split = KVSplit(number, tile=tile, split_idx=number - first, num_splits=past - first)
    return split


@triton.jit
def count_key_tiles(start, end, S: tl.constexpr):
    """Count at least one, since a query tile that sees no key must still write its zeros."""
    return tl.maximum(tl.cdiv(end, S.BLOCK_N) - start // S.BLOCK_N, 1)


@triton.jit
def split_keys(start, end, split, plan, S: tl.constexpr):
    """Return a split's nearly equal part of keys [start, end), cut at multiples of BLOCK_N."""
    if plan is not None:
        key_tiles = count_key_tiles(start, end, S)
        first = start // S.BLOCK_N + split.split_idx * key_tiles // split.num_splits
        past = start // S.BLOCK_N + (split.split_idx + 1) * key_tiles // split.num_splits
        start, end = tl.maximum(start, first * S.BLOCK_N), tl.minimum(end, past * S.BLOCK_N)
    return start, end


@triton.jit
def partial_row(plan, number, kv_head, row, S: tl.constexpr):
    return (number.to(tl.int64) * S.KV_HEADS + kv_head) * plan.ROWS + row


@triton.jit
def store_split(out, lse, queries, kv_head, result, split, plan, S: tl.constexpr):
    """Store a result in the output if it is its tile's only one, and otherwise for the merge."""
    is_whole = split.num_splits == 1
    store_output(out, lse, queries.token, queries.head, queries.live & is_whole, result, S)
    if plan is not None:
        row = partial_row(plan, split.number, kv_head, tl.arange(0, S.BLOCK_M), S)
        live = queries.live & ~is_whole
        store_vectors(plan.partial_out + row * S.VALUE_DIM, result[0], live, S.VALUE_DIM)
        tl.store(plan.partial_lse + row, result[1], mask=live)


@triton.jit(do_not_specialize=["cu_seqlens_q", "num_seqs", "num_tiles"])
def merge_splits_kernel(
    out,  # (tokens, heads, VALUE_DIM)
    lse,  # (tokens, heads), or None
    cu_seqlens_q,  # (num_seqs + 1,), or None for decode
    num_seqs,
    num_tiles,
    plan,
    MERGE_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_DIMS: tl.constexpr,  # a second axis of the grid cuts a large head into parts of this size
    S: tl.constexpr,
):
    """Merge on the attention kernel's grid. The programs of a split tile share out its rows."""
    kv_head = tl.program_id(0) % S.KV_HEADS
    split = find_split(tl.program_id(0) // S.KV_HEADS, plan)
    if (split.num_splits > 1) & (split.split_idx < split.num_splits):
        tile = find_tile(split.tile, num_tiles, cu_seqlens_q, num_seqs, S)
        rows = live_rows(tile, S)
        dim = tl.program_id(1) * MERGE_DIMS + tl.arange(0, MERGE_DIMS)[None, :]
        for first in range(split.split_idx * MERGE_ROWS, rows, split.num_splits * MERGE_ROWS):
            row = first + tl.arange(0, MERGE_ROWS)
            live = row < rows
            merged, merged_lse = _merge_rows(plan, split, kv_head, row, dim, live, MERGE_SPLITS, S)
            token, head = unpack_rows(tile.first_row + row, kv_head, S)
            stored = output_row(tile.q_start + token, head, S)
            vectors = out + stored[:, None] * S.VALUE_DIM + dim
            tl.store(vectors, merged, mask=live[:, None] & (dim < S.VALUE_DIM))
            if lse is not None:
                tl.store(lse + stored, merged_lse, mask=live & (tl.program_id(1) == 0))


@triton.jit
def _merge_rows(plan, split, kv_head, row, dim, live, MERGE_SPLITS: tl.constexpr, S: tl.constexpr):
    """Run an online softmax again: a split's share of the result is the softmax of its LSE."""
    acc = tl.full((row.shape[0], dim.shape[1]), 0.0, tl.float32)
    row_max = tl.full(row.shape, float("-inf"), tl.float32)
    row_sum = tl.full(row.shape, 0.0, tl.float32)
    for first in range(0, split.num_splits, MERGE_SPLITS):
        index = first + tl.arange(0, MERGE_SPLITS)[:, None]
        wanted = (index < split.num_splits) & live[None, :]  # [MERGE_SPLITS, MERGE_ROWS]
        stored = partial_row(plan, split.number - split.split_idx + index, kv_head, row[None, :], S)
        partial_lse = tl.load(plan.partial_lse + stored, mask=wanted, other=float("-inf"))
        partial_out = tl.load(
            plan.partial_out + stored[:, :, None] * S.VALUE_DIM + dim[None, :, :],
            mask=wanted[:, :, None] & (dim[None, :, :] < S.VALUE_DIM),
            other=0.0,
        )

        new_max = tl.maximum(row_max, tl.max(partial_lse, 0))
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)  # no key seen yet
        weight = tl.exp(partial_lse - shift[None, :])
        rescale = tl.exp(row_max - shift)
        acc = acc * rescale[:, None] + tl.sum(weight[:, :, None] * partial_out.to(tl.float32), 0)
        row_sum = row_sum * rescale + tl.sum(weight, 0)
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1.0)  # a row that saw nothing gives zeros and an LSE of -inf
    return acc / row_sum[:, None], row_max + tl.log(row_sum)


@triton.jit(
    do_not_specialize=[
        "kv_lens",
        "cu_seqlens_q",
        "num_seqs",
        "num_tiles",
        "min_size",
        "max_per_tile",
        "max_total",
    ]
)
def plan_splits_kernel(
    cu_splits,  # this and the next are the result, as in `SplitPlan`
    split_tiles,
    kv_lens,  # (num_seqs,)
    cu_seqlens_q,  # (num_seqs + 1,), or None for decode
    num_seqs,
    num_tiles,
    min_size,  # of a split, in tiles of keys
    max_per_tile,
    max_total,  # what the grid and the scratch can hold
    scoring,
    SMS: tl.constexpr,  # None fixes the size at `min_size`
    S: tl.constexpr,
):
    """Choose a split size, in one program. A tile with n key tiles gets ceil(n / size) splits."""
    lengths = Lengths(kv_lens, cu_seqlens_q, num_seqs, num_tiles)
    size = min_size
    if SMS is not None:
        size = _best_size(lengths, min_size, max_total, scoring, SMS, S)

    tl.store(cu_splits, 0)
    total = 0
    for first in range(0, num_tiles, TILES_AT_ONCE):
        number = first + tl.arange(0, TILES_AT_ONCE)
        _, key_tiles = _tile_sizes(number, lengths, scoring, S)
        splits = tl.minimum(tl.cdiv(key_tiles, size), max_per_tile)
        tl.store(cu_splits + number + 1, total + tl.cumsum(splits, 0), mask=number < num_tiles)
        total += tl.sum(splits, 0)
    tl.debug_barrier()  # other threads read what was just stored

    # Each split's tile is searched for here, so that no attention program begins with that.
    for first in range(0, max_total, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)
        tl.store(split_tiles + split, search_tile(cu_splits, num_tiles, split), split < max_total)


@triton.jit
def search_tile(cu_splits, num_tiles, split):
    """Return the query tile of each split, by a binary search."""
    tile = tl.zeros_like(split)
    candidates = num_tiles  # those from `tile` on
    while candidates > 1:
        middle = tile + candidates // 2
        tile = tl.where(tl.load(cu_splits + middle) <= split, middle, tile)
        candidates -= candidates // 2
    return tile


@triton.jit
def _tile_sizes(number, lengths, scoring, S: tl.constexpr):
    """Return the live rows and the key tiles of each query tile, or zeros if it does not exist."""
    within = tl.minimum(number, lengths.num_tiles - 1)
    tile = find_tile(within, lengths.num_tiles, lengths.cu_seqlens_q, lengths.num_seqs, S)
    start, end = tile_keys(tile, tl.load(lengths.kv_lens + tile.seq), scoring, S)
    exists = (number < lengths.num_tiles) & (live_rows(tile, S) > 0)
    rows = tl.where(exists, live_rows(tile, S), 0)
    return rows, tl.where(exists, count_key_tiles(start, end, S), 0)


@triton.jit
def _best_size(lengths, min_size, max_total, scoring, SMS: tl.constexpr, S: tl.constexpr):
    """Estimate the launch's time for CANDIDATES split sizes at once, and return the best.

    Small splits even out the SMs' loads, but each reads its queries again and writes a partial
    result. Time is counted in key tiles. Programs take the first free SM, in launch order.
    """
    longest = 0
    fullest = 0
    for first in range(0, lengths.num_tiles, TILES_AT_ONCE):
        rows, key_tiles = _tile_sizes(first + tl.arange(0, TILES_AT_ONCE), lengths, scoring, S)
        longest = tl.maximum(longest, tl.max(key_tiles, 0))
        fullest = tl.maximum(fullest, tl.max(rows, 0))
    min_size = tl.maximum(min_size, tl.cdiv(fullest * MIN_KEYS_PER_ROW, S.BLOCK_N))
    # The candidates cut the longest tile in 1, 2, 3, ... 32, and then 40, 48, ... 288.
    rank = 1 + tl.arange(0, CANDIDATES)
    sizes = tl.maximum(tl.cdiv(longest, tl.maximum(rank, 32 + 8 * (rank - 32))), min_size)

    overhead = min_size / MIN_OVER_OVERHEAD
    total = tl.zeros_like(sizes)  # of splits
    work = tl.zeros_like(sizes).to(tl.float32)
    finish = work
    largest = work
    for first in range(0, lengths.num_tiles, TILES_AT_ONCE):
        _, tile_lengths = _tile_sizes(first + tl.arange(0, TILES_AT_ONCE), lengths, scoring, S)
        splits = tl.cdiv(tile_lengths[None, :], sizes[:, None])  # [CANDIDATES, TILES_AT_ONCE]
        tile_work = tile_lengths[None, :] + overhead * splits
        split_work = tile_work / tl.maximum(splits, 1)
        # A tile's last split starts no later than when all before it is shared out evenly.
        before = work[:, None] + tl.cumsum(tile_work, 1) - split_work
        finish = tl.maximum(finish, tl.max(before * (S.KV_HEADS / SMS) + split_work, 1))
        largest = tl.maximum(largest, tl.max(split_work, 1))
        work += tl.sum(tile_work, 1)
        total += tl.sum(splits, 1)

    # Where splits are alike, counting whole waves of them gives the tighter bound.
    time = tl.minimum(finish, tl.cdiv(total * S.KV_HEADS, SMS) * largest)
    time = tl.where(total <= max_total, time, float("inf"))  # the first candidate always fits
    return tl.max(tl.where(time == tl.min(time, 0), sizes, 0), 0)
