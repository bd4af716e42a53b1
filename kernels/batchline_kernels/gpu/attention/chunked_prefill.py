"""Chunked prefill: a chunk of queries over the paged context so far, the chunk's own keys included.

Grid: one flat axis of KV splits x KV heads. A query tile's keys are split where a short chunk on a
      long context would leave SMs idle.
Tile: BLOCK_M (token, query head) pairs of one KV head, against BLOCK_N keys at a time, found
      through the block table; 128 x 128 on an H100 at head size 128. A short chunk, such as a few
      draft tokens, takes 32 or 16 rows.

`mixed_attention` is the same kernel for a step that has decodes too. Its tiles are small enough for
two programs to fit an SM, so that compute-bound and memory-bound programs can share one.
"""

from typing import Unpack

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Launch,
    Prepared,
    as_indices,
    find_prefill_tile,
    live_rows,
)
from batchline_kernels.gpu.attention.online_softmax import (
    SequenceKV,
    attend,
    load_queries,
    tile_keys,
    visible_keys,
)
from batchline_kernels.gpu.attention.split_kv import (
    find_split,
    plan_splits,
    split_keys,
    store_split,
)
from batchline_kernels.gpu.attention.trees import plan_trees
from batchline_kernels.gpu.tiles import short_rows
from batchline_kernels.options import ChunkOptions, Result
from batchline_kernels.validation import check_paged

SixTensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]  # as `chunked_prefill` takes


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
def chunked_prefill_kernel(
    out,  # (tokens, heads, VALUE_DIM)
    lse,  # (tokens, heads), or None
    block_table,  # (num_seqs, table_width)
    table_width,
    kv_lens,  # (num_seqs,)
    cu_seqlens_q,  # (num_seqs + 1,)
    num_seqs,
    num_tiles,
    q,  # (tokens, heads, HEAD_DIM)
    k,  # (blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    v,  # as k, with VALUE_DIM
    scoring,
    plan,  # None if no tile can be split
    trees,  # None without `parents`
    MIXED: tl.constexpr,
    S: tl.constexpr,
    SHORT: tl.constexpr,  # S, with fewer rows
    SHORTEST: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    number = tl.program_id(0) // S.KV_HEADS
    if MIXED:
        # Decodes are at one end and chunks at the other, so neighbours take from each end in turn.
        total = num_tiles if plan is None else tl.load(plan.cu_splits + num_tiles)
        in_turn = tl.where(number % 2 == 0, number // 2, total - 1 - number // 2)
        number = tl.where(number < total, in_turn, number)
    split = find_split(number, plan)
    tile = find_prefill_tile(split.tile, num_tiles, cu_seqlens_q, num_seqs, S)
    rows = live_rows(tile, S)
    if (split.split_idx < split.num_splits) & (rows > 0):  # otherwise this program is surplus
        table_row = block_table + tile.seq.to(tl.int64) * table_width
        kv = SequenceKV(k, v, kv_head, table_row=table_row, k_start=None)
        kv_len = tl.load(kv_lens + tile.seq)
        # The tile takes the fewest rows that hold its own. Only the device knows how many.
        if S.BLOCK_M == SHORTEST.BLOCK_M or rows > SHORT.BLOCK_M:
            _attend_tile(out, lse, q, tile, kv, kv_len, scoring, split, plan, trees, S)
        elif SHORT.BLOCK_M > SHORTEST.BLOCK_M and rows > SHORTEST.BLOCK_M:
            _attend_tile(out, lse, q, tile, kv, kv_len, scoring, split, plan, trees, SHORT)
        else:
            _attend_tile(out, lse, q, tile, kv, kv_len, scoring, split, plan, trees, SHORTEST)


@triton.jit
def _attend_tile(out, lse, q, tile, kv, kv_len, scoring, split, plan, trees, S: tl.constexpr):
    start, end = tile_keys(tile, kv_len, scoring, S)
    queries = load_queries(q, tile, kv.kv_head, kv_len, trees, S)
    if trees is not None:  # a late token of a tree may be shallow, and its window then begins early
        earliest, _ = visible_keys(queries.tree.stem_end, kv_len * 0, kv_len, scoring)
        start = tl.minimum(start, earliest)
    start, end = split_keys(start, end, split, plan, S)
    result = attend(queries, kv, scoring, start, end, has_sink=split.split_idx == 0, S=S)
    store_split(out, lse, queries, kv.kv_head, result, split, plan, S)


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[ChunkOptions],
) -> Result:
    """Return the attention of each sequence's newest tokens over its cached keys.

    q is packed (tokens, heads, dim); the caches are (blocks, block size, KV heads, dim) and already
    hold the chunk. `kv_lens` counts the chunk too.
    """
    arguments = (q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q)
    return prepare_chunked_prefill(*arguments, options, may_be_unpaged=True).run_once()


def mixed_attention(*arguments: *SixTensors, **options: Unpack[ChunkOptions]) -> Result:
    """Run `chunked_prefill` on a step that also has decodes, each as a chunk of one token."""
    return prepare_chunked_prefill(*arguments, options, mixed=True).run_once()


def prepare_chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    options: ChunkOptions,
    *,
    first_row: int = 0,
    mixed: bool = False,
    may_be_unpaged: bool = False,
) -> Prepared:
    """Prepare the call. `cu_seqlens_q` need not cover all of `q`, nor begin at zero.

    A layer's queries and outputs may be longer than `q`, whose rows begin at their `first_row`.
    """
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, options)
    num_seqs, table_width = block_table.shape
    kernel = "mixed_attention" if mixed else "chunked_prefill"
    launch = Launch(kernel, q, k_cache, v_cache, features, may_be_unpaged and table_width == 1)
    if not len(q):
        return Prepared(launch.operands)
    kv_lens = as_indices(kv_lens)
    cu_seqlens_q = as_indices(cu_seqlens_q + first_row if first_row else cu_seqlens_q)
    trees = None
    if (parents := features.parents) is not None:
        trees = plan_trees(F.pad(parents, (first_row, 0)) if first_row else parents, cu_seqlens_q)
    grid = plan_splits(launch, kv_lens, cu_seqlens_q, table_width)

    shape = launch.shape
    head_dim = max(shape.HEAD_DIM, shape.VALUE_DIM)
    short, shortest = (shape._replace(BLOCK_M=n) for n in short_rows(launch.tile, head_dim))
    if mixed:  # the shortest is then the decodes' loop, and keeps their edge
        shortest = shortest._replace(EDGE_N=shape.BLOCK_N)
    attend = launch.bind(
        chunked_prefill_kernel,
        grid.programs,
        block_table=as_indices(block_table),
        table_width=table_width,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        num_seqs=num_seqs,
        num_tiles=grid.num_tiles,
        plan=grid.plan,
        trees=trees,
        MIXED=mixed,
        SHORT=short,
        SHORTEST=shortest,
    )
    return Prepared(launch.operands, attend, grid.merge)
