"""Ragged prefill: packed prompts of different lengths, with no padding.

Grid: one flat axis of (query tiles of all sequences) x (KV heads).
Tile: BLOCK_M (token, query head) pairs of one KV head, against BLOCK_N packed keys at a time;
      128 x 128 on an H100 at head size 128.
"""

from typing import Unpack

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Launch,
    Prepared,
    as_indices,
    find_prefill_tile,
    live_rows,
    store_output,
)
from batchline_kernels.gpu.attention.online_softmax import (
    SequenceKV,
    attend,
    load_queries,
    tile_keys,
)
from batchline_kernels.options import Options, Result
from batchline_kernels.validation import check_ragged


@triton.jit(do_not_specialize=["num_seqs", "cu_seqlens_q", "cu_seqlens_k"])
def ragged_prefill_kernel(
    out,  # (tokens, heads, VALUE_DIM)
    lse,  # (tokens, heads), or None
    cu_seqlens_q,  # (num_seqs + 1,)
    cu_seqlens_k,  # (num_seqs + 1,)
    num_seqs,
    q,  # (tokens, heads, HEAD_DIM)
    k,  # (keys, KV_HEADS, HEAD_DIM)
    v,  # as k, with VALUE_DIM
    scoring,
    S: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    num_tiles = tl.num_programs(0) // S.KV_HEADS
    tile = find_prefill_tile(tl.program_id(0) // S.KV_HEADS, num_tiles, cu_seqlens_q, num_seqs, S)
    if live_rows(tile, S) > 0:  # otherwise this program is surplus
        k_start = tl.load(cu_seqlens_k + tile.seq)
        kv_len = tl.load(cu_seqlens_k + tile.seq + 1) - k_start
        kv = SequenceKV(k, v, kv_head, table_row=None, k_start=k_start)
        start, end = tile_keys(tile, kv_len, scoring, S)
        queries = load_queries(q, tile, kv_head, kv_len, trees=None, S=S)
        result = attend(queries, kv, scoring, start, end, has_sink=True, S=S)
        store_output(out, lse, queries.token, queries.head, queries.live, result, S)


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[Options],
) -> Result:
    """Return the attention within each packed sequence.

    q is (tokens, heads, dim); k and v are (tokens, KV heads, dim). Sequence i is rows cu_seqlens[i]
    to cu_seqlens[i + 1], and `cu_seqlens_k` defaults to `cu_seqlens_q`.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
    return prepare_ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, options).run_once()


def prepare_ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: Options
) -> Prepared:
    features = check_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    launch = Launch("ragged_prefill", q, k, v, features)
    if not len(q):
        return Prepared(launch.operands)
    num_seqs = len(cu_seqlens_q) - 1
    attend = launch.bind(
        ragged_prefill_kernel,
        launch.prefill_tiles(num_seqs) * launch.shape.KV_HEADS,
        cu_seqlens_q=as_indices(cu_seqlens_q),
        cu_seqlens_k=as_indices(cu_seqlens_k),
        num_seqs=num_seqs,
    )
    return Prepared(launch.operands, attend)
