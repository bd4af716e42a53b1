"""A mixed step in one launch, so that compute-bound and memory-bound programs share the SMs.

Grid: that of chunked prefill, but taken from both ends in turn. A batch has its decodes at one end
      and its chunks at the other, so neighbouring programs are of different kinds.
Tile: 64 x 64 for a chunk, 32 x 64 for a short one and 16 x 64 for a decode, on an H100 at head size
      128. All are small enough for two programs to fit an SM.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import Launch, Operands
from batchline_kernels.gpu.pieces import find_piece
from batchline_kernels.gpu.query_tiles import attend_fitted_tile, find_prefill_tile, live_rows
from batchline_kernels.gpu.records import Context
from batchline_kernels.gpu.splits import PagedWork
from batchline_kernels.options import ChunkOptions, Result
from batchline_kernels.validation import check_paged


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
def mixed_attention_kernel(
    out,  # (tokens, heads, DIM)
    lse,  # (tokens, heads), or None
    block_table,  # (num_seqs, table_width)
    table_width,
    kv_lens,  # (num_seqs,)
    cu_seqlens_q,  # (num_seqs + 1,)
    num_seqs,
    num_tiles,
    q,  # Heads: (tokens, heads, DIM)
    k,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v,  # as k
    scoring,
    splits,  # None if no tile can be split
    trees,  # None without `parents`
    S: tl.constexpr,
    SHORT: tl.constexpr,  # S, with fewer rows
    SHORTEST: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    pieces = num_tiles if splits is None else tl.load(splits.first_pieces + num_tiles)
    turn = tl.program_id(0) // S.KV_HEADS
    if turn < pieces:  # otherwise it is surplus
        number = tl.where(turn % 2 == 0, turn // 2, pieces - 1 - turn // 2)
        piece = find_piece(number, splits)
        tile = find_prefill_tile(piece.tile, num_tiles, cu_seqlens_q, num_seqs, S)
        blocks = block_table + tile.seq.to(tl.int64) * table_width
        context = Context(k, v, origin=blocks, kv_head=kv_head)
        if live_rows(tile, S) > 0:
            attend_fitted_tile(
                out=out,
                lse=lse,
                q=q,
                tile=tile,
                context=context,
                kv_len=tl.load(kv_lens + tile.seq),
                scoring=scoring,
                piece=piece,
                splits=splits,
                trees=trees,
                S=S,
                SHORT=SHORT,
                SHORTEST=SHORTEST,
            )


def mixed_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[ChunkOptions],
) -> Result:
    """The arguments and the result of `chunked_prefill`. A decode is a chunk of one token."""
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        options=options,
    )
    launch = Launch("mixed_attention", q, k_cache, v_cache, features, block_table.shape[1])
    if len(q):
        with torch.cuda.device_of(q):
            work = PagedWork(launch, block_table, kv_lens, cu_seqlens_q)
            launch_mixed_attention(work, launch.operands)
    return launch.operands.result()


def launch_mixed_attention(work: PagedWork, operands: Operands) -> None:
    mixed_attention_kernel[work.grid](
        out=operands.out,
        lse=operands.lse,
        block_table=work.block_table,
        table_width=work.table_width,
        kv_lens=work.kv_lens,
        cu_seqlens_q=work.cu_seqlens_q,
        num_seqs=work.num_seqs,
        num_tiles=work.num_tiles,
        q=operands.q,
        k=operands.k,
        v=operands.v,
        scoring=operands.scoring,
        splits=work.splits,
        trees=work.trees,
        S=work.launch.shape,
        SHORT=work.launch.short,
        SHORTEST=work.launch.shortest,
        num_warps=work.launch.warps,
        num_stages=work.launch.stages,
        enable_fp_fusion=True,
    )
    work.merge(operands)
