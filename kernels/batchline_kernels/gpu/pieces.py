"""A piece is one program's share of a query tile's keys. `split_plan.py` decides how many."""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import store_vectors
from batchline_kernels.gpu.casts import narrow
from batchline_kernels.gpu.records import Piece


@triton.jit
def find_piece(number, splits):
    """Pieces are numbered tile by tile. One past the last has `split >= splits`, and no work."""
    if splits is None:
        piece = Piece(number, tile=number, split=number * 0, splits=number * 0 + 1)
    else:
        tile = tl.load(splits.owners + number)
        first = tl.load(splits.first_pieces + tile)
        past = tl.load(splits.first_pieces + tile + 1)
        piece = Piece(number, tile=tile, split=number - first, splits=past - first)
    return piece


@triton.jit
def count_key_tiles(start, end, S: tl.constexpr):
    """At least one: a tile of queries that sees no key must still write its zeros."""
    return tl.maximum(tl.cdiv(end, S.KEYS) - start // S.KEYS, 1)


@triton.jit
def keys_of_piece(start, end, piece, S: tl.constexpr):
    """Nearly equal parts of [start, end), cut at multiples of KEYS. Later ones are the longer."""
    key_tiles = count_key_tiles(start, end, S)
    first = start // S.KEYS + piece.split * key_tiles // piece.splits
    past = start // S.KEYS + (piece.split + 1) * key_tiles // piece.splits
    return tl.maximum(start, first * S.KEYS), tl.minimum(end, past * S.KEYS)


@triton.jit
def partial_row(splits, piece, kv_head, row, S: tl.constexpr):
    return (piece.to(tl.int64) * S.KV_HEADS + kv_head) * splits.ROWS + row


@triton.jit
def store_partial(splits, piece, kv_head, live, attended, log_sum, S: tl.constexpr):
    row = partial_row(splits, piece, kv_head, tl.arange(0, S.ROWS), S)  # [ROWS]
    attended = narrow(attended, splits.partials.dtype.element_ty)
    store_vectors(splits.partials + row * S.DIM, attended, live, S)
    tl.store(splits.log_sums + row, log_sum, mask=live)
