"""Paged decode: one query per sequence, through the block table, with keys split across programs.

Grid: one flat axis of pieces x KV heads. A piece is a sequence with all its keys, or with a part of
      them: the device cuts them by their true lengths, so that every SM has as much to read.
Tile: the query heads of one KV head, padded to ROWS so that tl.dot applies, against KEYS keys at a
      time; 16 x 64 on an H100 at head size 128.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import Launch, Operands
from batchline_kernels.gpu.pieces import find_piece
from batchline_kernels.gpu.query_tiles import attend_tile, find_decode_tile
from batchline_kernels.gpu.records import Context
from batchline_kernels.gpu.splits import PagedWork
from batchline_kernels.options import DecodeOptions, Result
from batchline_kernels.validation import check_paged


@triton.jit(do_not_specialize=["block_table", "table_width", "kv_lens"])
def paged_decode_kernel(
    out,  # (seqs, heads, DIM)
    lse,  # (seqs, heads), or None
    block_table,  # (seqs, table_width)
    table_width,
    kv_lens,  # (seqs,)
    q,  # Heads: (seqs, heads, DIM)
    k,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v,  # as k
    scoring,
    splits,  # None if no sequence can be split
    S: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    piece = find_piece(tl.program_id(0) // S.KV_HEADS, splits)
    if piece.split < piece.splits:  # otherwise it is surplus
        tile = find_decode_tile(piece.tile, S)
        blocks = block_table + tile.seq.to(tl.int64) * table_width
        context = Context(k, v, origin=blocks, kv_head=kv_head)
        attend_tile(
            out=out,
            lse=lse,
            q=q,
            tile=tile,
            context=context,
            kv_len=tl.load(kv_lens + tile.seq),
            scoring=scoring,
            piece=piece,
            splits=splits,
            trees=None,
            S=S,
        )


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    """Attention of each sequence's newest token over its cached keys, its own included.

    q is (seqs, heads, dim); the caches are (blocks, block size, KV heads, dim).
    """
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=None,
        options=options,
    )
    launch = Launch("paged_decode", q, k_cache, v_cache, features, block_table.shape[1])
    if len(q):
        with torch.cuda.device_of(q):
            work = PagedWork(launch, block_table, kv_lens, cu_seqlens_q=None)
            launch_paged_decode(work, launch.operands)
    return launch.operands.result()


def launch_paged_decode(work: PagedWork, operands: Operands) -> None:
    paged_decode_kernel[work.grid](
        out=operands.out,
        lse=operands.lse,
        block_table=work.block_table,
        table_width=work.table_width,
        kv_lens=work.kv_lens,
        q=operands.q,
        k=operands.k,
        v=operands.v,
        scoring=operands.scoring,
        splits=work.splits,
        S=work.launch.shape,
        num_warps=work.launch.warps,
        num_stages=work.launch.stages,
        enable_fp_fusion=True,
    )
    work.merge(operands)
