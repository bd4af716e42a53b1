"""Latent decode: multi-head latent attention, with the keys' expansion absorbed into the queries.

The cache has one entry for each token, which all heads share. All of it is the key, and its first
`value_dim` elements are the value, so the loop loads it once and uses it as both.

Grid: one program for each SM. The keys of all the query tiles are laid end to end and cut into
      equal shares, and a program takes the KV splits in its share one after another. Queries and
      partial results are large here, and this makes the fewest splits that load every SM evenly.
Tile: 16 heads against 64 entries on an H100, or 64 (token, head) pairs against 32. With more heads
      than rows, neighbouring programs take the same entries at the same time, so that L2 has them.
"""

from dataclasses import replace
from math import ceil
from typing import Unpack

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Launch,
    Prepared,
    as_indices,
    find_tile,
    live_rows,
    padded,
)
from batchline_kernels.gpu.attention.online_softmax import (
    SequenceKV,
    attend,
    load_queries,
    tile_keys,
)
from batchline_kernels.gpu.attention.split_kv import (
    MIN_SPLIT_KEYS,
    TILES_AT_ONCE,
    Lengths,
    SplitKind,
    allocate_plan,
    find_split,
    search_tile,
    store_split,
)
from batchline_kernels.gpu.attention.trees import plan_trees
from batchline_kernels.gpu.tiles import choose_latent_tile, current_target
from batchline_kernels.options import LATENT, UNBOUNDED, LatentOptions, Result
from batchline_kernels.validation import check_latent

# All in keys.
MIN_SHARE = tl.constexpr(MIN_SPLIT_KEYS)
TILE_COST = tl.constexpr(32)  # of loading a tile's queries and storing its result
MIN_CUT = tl.constexpr(96)  # a cut that would leave less than this on one side is not made


@triton.jit(
    do_not_specialize=[
        "block_table",
        "table_width",
        "kv_lens",
        "cu_seqlens_q",
        "num_seqs",
        "num_tiles",
    ]
)
def latent_decode_kernel(
    out,  # (tokens, heads, VALUE_DIM)
    lse,  # (tokens, heads), or None
    block_table,  # (num_seqs, table_width)
    table_width,
    kv_lens,  # (num_seqs,)
    cu_seqlens_q,  # (num_seqs + 1,), or None for one token a sequence
    num_seqs,
    num_tiles,
    q,  # (tokens, heads, HEAD_DIM)
    k,  # (blocks, BLOCK_SIZE, 1, HEAD_DIM)
    v,  # None
    scoring,
    plan,
    cu_shares,  # (shares + 1,): the number of each share's first KV split
    first_keys,  # (splits + 1,)
    trees,  # None without `parents`
    S: tl.constexpr,  # KV_HEADS counts the groups of heads that have programs of their own
):
    group = tl.program_id(0) % S.KV_HEADS
    share = tl.program_id(0) // S.KV_HEADS
    for number in range(tl.load(cu_shares + share), tl.load(cu_shares + share + 1)):
        split = find_split(tl.cast(number, tl.int32), plan)
        tile = find_tile(split.tile, num_tiles, cu_seqlens_q, num_seqs, S)
        kv_len = tl.load(kv_lens + tile.seq)
        queries = load_queries(q, tile, group, kv_len, trees, S)

        _, end = tile_keys(tile, kv_len, scoring, S)
        start = tl.load(first_keys + number)
        is_last = split.split_idx == split.num_splits - 1
        end = tl.minimum(end, tl.load(first_keys + number + 1, mask=~is_last, other=end))
        table_row = block_table + tile.seq.to(tl.int64) * table_width
        kv = SequenceKV(k, v, kv_head=group * 0, table_row=table_row, k_start=None)

        result = attend(queries, kv, scoring, start, end, has_sink=False, S=S)
        store_split(out, lse, queries, group, result, split, plan, S)


@triton.jit(do_not_specialize=["kv_lens", "cu_seqlens_q", "num_seqs", "num_tiles", "max_splits"])
def plan_shares_kernel(
    plan,  # this and the next two are the result
    cu_shares,
    first_keys,
    starts,  # (num_tiles + 1,) int64 scratch: where each tile begins, with all laid end to end
    kv_lens,
    cu_seqlens_q,
    num_seqs,
    num_tiles,
    max_splits,
    scoring,
    SHARES: tl.constexpr,
    S: tl.constexpr,
):
    """Cut the tiles' keys into SHARES equal shares, in one program."""
    tl.store(starts, 0)
    total = tl.full((), 0, tl.int64)
    for first in range(0, num_tiles, TILES_AT_ONCE):
        number = first + tl.arange(0, TILES_AT_ONCE)
        tile = find_tile(tl.minimum(number, num_tiles - 1), num_tiles, cu_seqlens_q, num_seqs, S)
        _, end = tile_keys(tile, tl.load(kv_lens + tile.seq), scoring, S)
        exists = (number < num_tiles) & (live_rows(tile, S) > 0)
        cost = tl.where(exists, tl.maximum(end, 0) + TILE_COST, 0).to(tl.int64)
        tl.store(starts + number + 1, total + tl.cumsum(cost, 0), mask=number < num_tiles)
        total += tl.sum(cost, 0)
    size = tl.maximum(tl.cdiv(total, SHARES), MIN_SHARE)
    tl.debug_barrier()  # other threads read what was just stored

    tl.store(plan.cu_splits, 0)
    count = 0
    for first in range(0, num_tiles, TILES_AT_ONCE):
        number = first + tl.arange(0, TILES_AT_ONCE)
        _, splits = _shares_of(tl.minimum(number, num_tiles - 1), starts, size)
        splits = tl.where(number < num_tiles, splits, 0)
        tl.store(plan.cu_splits + number + 1, count + tl.cumsum(splits, 0), number < num_tiles)
        count += tl.sum(splits, 0)
    tl.debug_barrier()

    each_share = tl.arange(0, padded(SHARES + 1))
    splits_before = tl.zeros_like(each_share)
    for first in range(0, max_splits, TILES_AT_ONCE):
        split = first + tl.arange(0, TILES_AT_ONCE)
        owner = search_tile(plan.cu_splits, num_tiles, split)
        split_idx = split - tl.load(plan.cu_splits + owner)
        share = _shares_of(owner, starts, size)[0] + split_idx
        cut = share * size - tl.load(starts + owner) - TILE_COST // 2
        first_key = tl.where(split_idx == 0, 0, (cut + S.BLOCK_N // 2) // S.BLOCK_N * S.BLOCK_N)
        tl.store(plan.split_tiles + split, owner, mask=split < max_splits)
        tl.store(first_keys + split, first_key.to(tl.int32), mask=split < count)
        is_before = (split < count)[None, :] & (share[None, :] < each_share[:, None])
        splits_before += tl.sum(is_before.to(tl.int32), 1)
    tl.store(cu_shares + each_share, splits_before, mask=each_share <= SHARES)


@triton.jit
def _shares_of(tile, starts, size):
    """Return each tile's first share, and how many shares have some of its keys."""
    start = tl.load(starts + tile)
    end = tl.load(starts + tile + 1)
    margin = tl.minimum((end - start) // 2, MIN_CUT)
    first = (start + margin) // size
    last = tl.maximum((end - margin - 1) // size, first)
    return first.to(tl.int32), tl.where(end > start, last - first + 1, 0).to(tl.int32)


def latent_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    value_dim: int,
    **options: Unpack[LatentOptions],
) -> Result:
    """Return the attention of each sequence's newest token over its cached latents.

    q is (seqs, heads, dim), the cache is (blocks, block size, dim), and the result is (seqs, heads,
    value_dim). With `cu_seqlens_q`, q is packed, and a sequence may have several tokens.
    """
    return prepare_latent_decode(q, kv_cache, block_table, kv_lens, value_dim, options).run_once()


def prepare_latent_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    value_dim: int,
    options: LatentOptions,
    *,
    first_row: int = 0,
) -> Prepared:
    """Prepare the call, as `prepare_chunked_prefill` does. A layer passes its cache as `k`."""
    call = check_latent(q, kv_cache, block_table, kv_lens, value_dim, options)
    heads = q.shape[1]
    target = current_target(q)
    max_rows = heads if call.cu_seqlens_q is None else UNBOUNDED
    tile = call.features.tile or choose_latent_tile(target.arch, max_rows, q.element_size())
    groups = heads // tile.rows if heads % tile.rows == 0 else 1
    k_cache = call.k_cache.expand(-1, -1, groups, -1)
    launch = Launch(LATENT, q, k_cache, call.v_cache, replace(call.features, tile=tile))
    if not len(q):
        return Prepared(launch.operands)

    shape = launch.shape
    num_seqs, table_width = block_table.shape
    offsets = trees = None
    if call.cu_seqlens_q is None:
        rows = min(shape.BLOCK_M, shape.GROUP)
        num_tiles = num_seqs * ceil(shape.GROUP / shape.BLOCK_M)
    else:
        rows = shape.BLOCK_M
        num_tiles = launch.prefill_tiles(num_seqs)
        offsets = as_indices(call.cu_seqlens_q + first_row if first_row else call.cu_seqlens_q)
        if (parents := call.features.parents) is not None:
            trees = plan_trees(F.pad(parents, (first_row, 0)), offsets)
    lengths = Lengths(as_indices(kv_lens), offsets, num_seqs, num_tiles)

    shares = max(1, target.sms // groups)
    max_splits = num_tiles + shares  # each cut between two shares adds at most one
    warps = shape.BLOCK_M // 16
    kind = SplitKind(0, partial_dtype=None, merge_splits=16, merge_rows=warps, merge_warps=warps)
    plan, merge = allocate_plan(launch, kind, lengths, rows, max_splits)
    cu_shares = plan.cu_splits.new_empty(shares + 1)
    first_keys = plan.cu_splits.new_empty(max_splits + 1)
    with torch.cuda.device_of(q):
        plan_shares_kernel[(1,)](
            plan=plan,
            cu_shares=cu_shares,
            first_keys=first_keys,
            starts=q.new_empty(num_tiles + 1, dtype=torch.int64),
            **lengths._asdict(),
            max_splits=max_splits,
            scoring=launch.operands.scoring,
            SHARES=shares,
            S=shape,
            num_warps=8,
            enable_fp_fusion=True,
        )
    attend = launch.bind(
        latent_decode_kernel,
        shares * groups,
        block_table=as_indices(block_table),
        table_width=table_width,
        **lengths._asdict(),
        plan=plan,
        cu_shares=cu_shares,
        first_keys=first_keys,
        trees=trees,
    )
    return Prepared(launch.operands, attend, merge)
