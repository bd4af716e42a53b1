"""Where things are: which tile a program owns, and the addresses of queries, keys and outputs.

Every index is widened to int64 before it meets a stride. `S` is a `launch.Shape`.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.casts import narrow


@triton.jit
def find_query_tile(cu_seqlens_q, num_seqs, S: tl.constexpr):
    """This program's sequence, KV head, and first (token, query head) row within the sequence.

    Sequence i owns the tiles from cu_seqlens_q[i] * GROUP // ROWS + i, so lengths can stay on the device.
    Tiles are taken last first, because the last tiles of a causal sequence have the most keys.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // S.KV_HEADS
    seq, past, first_tile = tile * 0, num_seqs, tile * 0
    while past - seq > 1:
        middle = (seq + past) // 2
        start = tl.load(cu_seqlens_q + middle) * S.GROUP // S.ROWS + middle
        found = start <= tile
        seq, past = tl.where(found, middle, seq), tl.where(found, past, middle)
        first_tile = tl.where(found, start, first_tile)
    return seq, program % S.KV_HEADS, (tile - first_tile) * S.ROWS


@triton.jit
def unpack_rows(first_row, kv_head, S: tl.constexpr):
    """Each tile row's token and query head. A token's heads are adjacent, so K and V are read once for all."""
    row = first_row + tl.arange(0, S.ROWS)
    return row // S.GROUP, kv_head * S.GROUP + row % S.GROUP


@triton.jit
def load_vectors(starts, live, S: tl.constexpr):
    """A (len(starts), PADDED_DIM) tile. Dead rows and the padding read as zero; `live` may be None."""
    dim = tl.arange(0, S.PADDED_DIM)[None, :]
    if live is None and S.DIM == S.PADDED_DIM:
        tile = tl.load(starts[:, None] + dim)
    elif live is None:
        tile = tl.load(starts[:, None] + dim, dim < S.DIM, 0.0)
    else:
        tile = tl.load(starts[:, None] + dim, live[:, None] & (dim < S.DIM), 0.0)
    return tile


@triton.jit
def store_vectors(starts, live, tile, S: tl.constexpr):
    dim = tl.arange(0, S.PADDED_DIM)[None, :]
    tl.store(starts[:, None] + dim, tile, live[:, None] & (dim < S.DIM))


@triton.jit
def locate(x, block, token, head):
    """The first element of each head vector in a `launch.Heads`. Packed rows ignore `block`."""
    offset = token.to(tl.int64) * x.token_stride + head.to(tl.int64) * x.head_stride
    if x.block_stride is not None:
        offset += block.to(tl.int64) * x.block_stride
    return x.data + offset


@triton.jit
def locate_scale(x, block, token, head, S: tl.constexpr):
    return x.scales + (block.to(tl.int64) * S.BLOCK_SIZE + token) * S.KV_HEADS + head


@triton.jit
def find_keys(origin, key, live, S: tl.constexpr):
    """Each key's block and its place there. `origin` is a row of the block table, or a first packed row.

    A block id is looked up per key, so the key tile is independent of the block size.
    """
    if S.BLOCK_SIZE == 0:
        block, token = key, origin + key
    else:
        entry, token = origin + key // S.BLOCK_SIZE, key % S.BLOCK_SIZE
        block = tl.load(entry) if live is None else tl.load(entry, live, 0)
    return block, token


@triton.jit
def load_keys(x, block, token, kv_head, live, dtype: tl.constexpr, S: tl.constexpr):
    """A (KEYS, PADDED_DIM) tile of K or V, dequantised if it has scales."""
    tile = load_vectors(locate(x, block, token, kv_head), live, S)
    if x.scales is not None:
        place = locate_scale(x, block, token, kv_head, S)
        scale = tl.load(place) if live is None else tl.load(place, live, 0.0)
        tile = narrow(tile.to(tl.float32) * scale[:, None], dtype)
    return tile


@triton.jit
def store_output(out, lse, token, head, live, values, log_sum, S: tl.constexpr):
    """`out` is contiguous (tokens, heads, DIM), and `lse` is (tokens, heads) or None."""
    row = token.to(tl.int64) * (S.KV_HEADS * S.GROUP) + head
    store_vectors(out + row * S.DIM, live, narrow(values, out.dtype.element_ty), S)
    if lse is not None:
        tl.store(lse + row, log_sum, live)
