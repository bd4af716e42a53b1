"""Merges the partial results of each query tile that was split. Its pieces share out the rows.

Grid: that of the attention kernel. Programs of a tile that was not split exit at once.
Tile: MERGE_SPLITS pieces by MERGE_ROWS rows by the head size.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import store_output, unpack_rows
from batchline_kernels.gpu.pieces import find_piece, partial_row
from batchline_kernels.gpu.query_tiles import find_tile, live_rows


@triton.jit(do_not_specialize=["cu_seqlens_q", "num_seqs", "num_tiles"])
def merge_splits_kernel(
    out,  # (tokens, heads, DIM)
    lse,  # (tokens, heads), or None
    cu_seqlens_q,  # (num_seqs + 1,), or None for decode
    num_seqs,
    num_tiles,
    splits,
    MERGE_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    S: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    piece = find_piece(tl.program_id(0) // S.KV_HEADS, splits)
    if (piece.splits > 1) & (piece.split < piece.splits):
        tile = find_tile(piece.tile, num_tiles, cu_seqlens_q, num_seqs, S)
        rows = live_rows(tile, S)
        for first in range(piece.split * MERGE_ROWS, rows, piece.splits * MERGE_ROWS):
            row = first + tl.arange(0, MERGE_ROWS)
            live = row < rows
            attended, log_sum = _merge(splits, piece, kv_head, row, live, MERGE_SPLITS, S)
            token, head = unpack_rows(tile.first_row + row, kv_head, S)
            store_output(
                out,
                lse=lse,
                token=tile.q_start + token,
                head=head,
                live=live,
                attended=attended,
                log_sum=log_sum,
                S=S,
            )


@triton.jit
def _merge(splits, piece, kv_head, row, live, MERGE_SPLITS: tl.constexpr, S: tl.constexpr):
    """An online softmax again: a piece's share of the result is the softmax of its LSE."""
    dim = tl.arange(0, S.PADDED_DIM)[None, None, :]
    merged = tl.full((row.shape[0], S.PADDED_DIM), 0.0, tl.float32)
    largest = tl.full(row.shape, float("-inf"), tl.float32)
    total = tl.full(row.shape, 0.0, tl.float32)
    for first in range(0, piece.splits, MERGE_SPLITS):
        split = first + tl.arange(0, MERGE_SPLITS)[:, None]
        wanted = (split < piece.splits) & live[None, :]  # [MERGE_SPLITS, MERGE_ROWS]
        place = partial_row(splits, piece.number - piece.split + split, kv_head, row[None, :], S)
        log_sum = tl.load(splits.log_sums + place, mask=wanted, other=float("-inf"))
        partials = tl.load(
            splits.partials + place[:, :, None] * S.DIM + dim,
            mask=wanted[:, :, None] & (dim < S.DIM),
            other=0.0,
        )

        new_largest = tl.maximum(largest, tl.max(log_sum, 0))
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)  # no key seen yet
        weight = tl.exp(log_sum - shift[None, :])
        rescale = tl.exp(largest - shift)
        merged = merged * rescale[:, None] + tl.sum(weight[:, :, None] * partials.to(tl.float32), 0)
        total = total * rescale + tl.sum(weight, 0)
        largest = new_largest

    total = tl.maximum(total, 1.0)  # a row that saw nothing gives zeros and an LSE of -inf
    return merged / total[:, None], largest + tl.log(total)
