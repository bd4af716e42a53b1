"""Chunked prefill: a chunk of queries over the paged context so far, the chunk's own keys included.

Grid: one flat axis of (query tiles of all sequences) x (KV heads).
Tile: ROWS (token, query head) pairs of one KV head, against KEYS keys at a time, each found through
      the block table; 128 x 64 on an H100 at head size 128.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import Launch, as_indices
from batchline_kernels.gpu.prefill_tile import attend_query_tile, find_query_tile
from batchline_kernels.gpu.records import Context
from batchline_kernels.options import PagedOptions, Result
from batchline_kernels.validation import check_paged


@triton.jit(do_not_specialize=["num_seqs", "table_width", "block_table", "kv_lens", "cu_seqlens_q"])
def chunked_prefill_kernel(
    out,  # (tokens, heads, DIM)
    lse,  # (tokens, heads), or None
    block_table,  # (num_seqs, table_width)
    table_width,
    kv_lens,  # (num_seqs,)
    cu_seqlens_q,  # (num_seqs + 1,)
    num_seqs,
    q,  # Heads: (tokens, heads, DIM)
    k,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v,  # as k
    scoring,
    S: tl.constexpr,
):
    seq, kv_head, first_row = find_query_tile(cu_seqlens_q, num_seqs, S)
    blocks = block_table + seq.to(tl.int64) * table_width
    kv_len = tl.load(kv_lens + seq)
    attend_query_tile(
        out=out,
        lse=lse,
        q=q,
        cu_seqlens_q=cu_seqlens_q,
        seq=seq,
        first_row=first_row,
        context=Context(k, v, origin=blocks, kv_head=kv_head),
        kv_len=kv_len,
        scoring=scoring,
        S=S,
    )


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[PagedOptions],
) -> Result:
    """Attention of each sequence's newest tokens over its cached keys.

    q is packed (tokens, heads, dim); the caches are (blocks, block size, KV heads, dim) and already
    hold the chunk. `kv_lens` counts the chunk too.
    """
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        options=options,
    )
    seqs, table_width = block_table.shape
    launch = Launch("chunked_prefill", q, k_cache, v_cache, features, table_width=table_width)
    if len(q) == 0:
        return launch.result()
    with torch.cuda.device_of(q):
        chunked_prefill_kernel[launch.prefill_grid(seqs)](
            out=launch.out,
            lse=launch.lse,
            block_table=as_indices(block_table),
            table_width=table_width,
            kv_lens=as_indices(kv_lens),
            cu_seqlens_q=as_indices(cu_seqlens_q),
            num_seqs=seqs,
            q=launch.q,
            k=launch.k,
            v=launch.v,
            scoring=launch.scoring,
            S=launch.shape,
            num_warps=launch.warps,
            num_stages=launch.stages,
        )
    return launch.result()
