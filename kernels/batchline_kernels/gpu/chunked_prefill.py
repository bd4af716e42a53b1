"""Chunked prefill: a chunk of queries over the paged context so far, the chunk's own keys included.

Grid: one flat axis of (query tiles of all sequences) x (KV heads).
Tile: ROWS (token, query head) pairs of one KV head, against KEYS keys at a time, each found through the
      block table; 128 x 64 on an H100 at head size 128.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import find_query_tile
from batchline_kernels.gpu.launch import Launch, indices
from batchline_kernels.gpu.online_softmax import attend_prefill_tile
from batchline_kernels.options import PagedOptions, Result
from batchline_kernels.validation import check_paged


@triton.jit(do_not_specialize=["num_seqs", "table_width", "block_table", "kv_lens", "cu_seqlens_q"])
def chunked_prefill_kernel(
    out,
    lse,
    block_table,
    table_width,
    kv_lens,
    cu_seqlens_q,
    num_seqs,
    q,
    k,
    v,
    scoring,
    S: tl.constexpr,
):
    seq, kv_head, first_row = find_query_tile(cu_seqlens_q, num_seqs, S)
    context = (k, v, block_table + seq.to(tl.int64) * table_width, kv_head)
    attend_prefill_tile(
        q, out, lse, cu_seqlens_q, seq, first_row, context, tl.load(kv_lens + seq), scoring, S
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

    q is packed (tokens, heads, dim); the caches are (blocks, block size, KV heads, dim) and already hold
    the chunk. `kv_lens` counts the chunk too.
    """
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, options)
    seqs, width = block_table.shape
    launch = Launch("chunked_prefill", q, k_cache, v_cache, features, width)
    if len(q):
        layout = (indices(block_table), width, indices(kv_lens), indices(cu_seqlens_q), seqs)
        with torch.cuda.device_of(q):
            chunked_prefill_kernel[launch.prefill_grid(seqs)](
                launch.out, launch.lse, *layout, **launch.arguments
            )
    return launch.result()
