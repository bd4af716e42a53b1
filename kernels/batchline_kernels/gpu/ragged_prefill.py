"""Ragged prefill: packed prompts of different lengths, with no padding.

Grid: one flat axis of (query tiles of all sequences) x (KV heads).
Tile: ROWS (token, query head) pairs of one KV head, against KEYS packed keys at a time;
      128 x 64 on an H100 at head size 128.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import find_query_tile
from batchline_kernels.gpu.launch import Launch, indices
from batchline_kernels.gpu.online_softmax import attend_prefill_tile
from batchline_kernels.options import Options, Result
from batchline_kernels.validation import check_ragged


@triton.jit(do_not_specialize=["num_seqs", "cu_seqlens_q", "cu_seqlens_k"])
def ragged_prefill_kernel(
    out, lse, cu_seqlens_q, cu_seqlens_k, num_seqs, q, k, v, scoring, S: tl.constexpr
):
    seq, kv_head, first_row = find_query_tile(cu_seqlens_q, num_seqs, S)
    k_start = tl.load(cu_seqlens_k + seq)
    kv_len = tl.load(cu_seqlens_k + seq + 1) - k_start
    attend_prefill_tile(
        q, out, lse, cu_seqlens_q, seq, first_row, (k, v, k_start, kv_head), kv_len, scoring, S
    )


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[Options],
) -> Result:
    """Attention within each packed sequence.

    q is (tokens, heads, dim); k and v are (tokens, KV heads, dim). Sequence i is rows cu_seqlens[i] to
    cu_seqlens[i + 1], and `cu_seqlens_k` defaults to `cu_seqlens_q`.
    """
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    features = check_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    launch, seqs = Launch("ragged_prefill", q, k, v, features), len(cu_seqlens_q) - 1
    if len(q):
        with torch.cuda.device_of(q):
            ragged_prefill_kernel[launch.prefill_grid(seqs)](
                launch.out,
                launch.lse,
                indices(cu_seqlens_q),
                indices(cu_seqlens_k),
                seqs,
                **launch.arguments,
            )
    return launch.result()
