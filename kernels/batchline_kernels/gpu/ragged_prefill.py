"""Ragged prefill: packed prompts of different lengths, with no padding.

Grid: one flat axis of (query tiles of all sequences) x (KV heads).
Tile: ROWS (token, query head) pairs of one KV head, against KEYS packed keys at a time;
      128 x 128 on an H100 at head size 128.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import Launch, Operands, as_indices
from batchline_kernels.gpu.query_tiles import attend_tile, find_prefill_tile, live_rows
from batchline_kernels.gpu.records import Context
from batchline_kernels.options import Options, Result
from batchline_kernels.validation import check_ragged


@triton.jit(do_not_specialize=["num_seqs", "cu_seqlens_q", "cu_seqlens_k"])
def ragged_prefill_kernel(
    out,  # (tokens, heads, DIM)
    lse,  # (tokens, heads), or None
    cu_seqlens_q,  # (num_seqs + 1,)
    cu_seqlens_k,  # (num_seqs + 1,)
    num_seqs,
    q,  # Heads: (tokens, heads, DIM)
    k,  # Heads: (keys, KV_HEADS, DIM)
    v,  # as k
    scoring,
    S: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    num_tiles = tl.num_programs(0) // S.KV_HEADS
    tile = find_prefill_tile(tl.program_id(0) // S.KV_HEADS, num_tiles, cu_seqlens_q, num_seqs, S)
    if live_rows(tile, S) > 0:  # otherwise this is one of the grid's surplus programs
        k_start = tl.load(cu_seqlens_k + tile.seq)
        context = Context(k, v, origin=k_start, kv_head=kv_head)
        attend_tile(
            out=out,
            lse=lse,
            q=q,
            tile=tile,
            context=context,
            kv_len=tl.load(cu_seqlens_k + tile.seq + 1) - k_start,
            scoring=scoring,
            piece=None,
            splits=None,
            trees=None,
            S=S,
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

    q is (tokens, heads, dim); k and v are (tokens, KV heads, dim). Sequence i is rows cu_seqlens[i]
    to cu_seqlens[i + 1], and `cu_seqlens_k` defaults to `cu_seqlens_q`.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
    features = check_ragged(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        options=options,
    )
    launch = Launch("ragged_prefill", q, k, v, features)
    if len(q):
        with torch.cuda.device_of(q):
            launch_ragged_prefill(
                launch,
                cu_seqlens_q=as_indices(cu_seqlens_q),
                cu_seqlens_k=as_indices(cu_seqlens_k),
                operands=launch.operands,
            )
    return launch.operands.result()


def launch_ragged_prefill(
    launch: Launch, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, operands: Operands
) -> None:
    seqs = cu_seqlens_q.shape[0] - 1
    programs = launch.prefill_tiles(seqs) * launch.shape.KV_HEADS
    ragged_prefill_kernel[(programs,)](
        out=operands.out,
        lse=operands.lse,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        num_seqs=seqs,
        q=operands.q,
        k=operands.k,
        v=operands.v,
        scoring=operands.scoring,
        S=launch.shape,
        num_warps=launch.warps,
        num_stages=launch.stages,
        enable_fp_fusion=True,
    )
