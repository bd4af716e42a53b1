"""Chunked prefill: a chunk of queries over the paged context so far, the chunk's own keys included.

Grid: one flat axis of pieces x KV heads. A piece is a query tile with all its keys, or with a part
      of them where a short chunk on a long context would leave SMs idle.
Tile: ROWS (token, query head) pairs of one KV head, against KEYS keys at a time, found through the
      block table; 128 x 128 on an H100 at head size 128. A short chunk, such as a few
      drafts, takes 32 or 16 rows.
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
def chunked_prefill_kernel(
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
    piece = find_piece(tl.program_id(0) // S.KV_HEADS, splits)
    tile = find_prefill_tile(piece.tile, num_tiles, cu_seqlens_q, num_seqs, S)
    if (piece.split < piece.splits) & (live_rows(tile, S) > 0):  # otherwise it is surplus
        blocks = block_table + tile.seq.to(tl.int64) * table_width
        context = Context(k, v, origin=blocks, kv_head=kv_head)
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


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[ChunkOptions],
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
    launch = Launch("chunked_prefill", q, k_cache, v_cache, features, block_table.shape[1])
    if len(q):
        with torch.cuda.device_of(q):
            work = PagedWork(launch, block_table, kv_lens, cu_seqlens_q)
            launch_chunked_prefill(work, launch.operands)
    return launch.operands.result()


def launch_chunked_prefill(work: PagedWork, operands: Operands) -> None:
    chunked_prefill_kernel[work.grid](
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
