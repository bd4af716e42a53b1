"""Where things are: the addresses of queries and outputs, and of a cache's slots.

Every index is widened to int64 before it meets a stride. `x` is a `Heads` and `S` a `Shape`.
A `live` mask of None means that every row is live, and leaves the load without a mask.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.casts import narrow


@triton.jit
def unpack_rows(row, kv_head, S: tl.constexpr):
    """Each row's token and query head. A token's heads are adjacent, and share K and V tiles."""
    token = row // S.GROUP
    head = kv_head * S.GROUP + row % S.GROUP
    return token, head


@triton.jit
def locate(x, block, token, head):
    """The first element of each head vector. Packed rows ignore `block`."""
    offset = token.to(tl.int64) * x.token_stride + head.to(tl.int64) * x.head_stride
    if x.block_stride is not None:
        offset += block.to(tl.int64) * x.block_stride
    return x.data + offset


@triton.jit
def locate_scale(x, block, token, head, S: tl.constexpr):
    slot = block.to(tl.int64) * S.BLOCK_SIZE + token
    return x.scales + slot * S.KV_HEADS + head


@triton.jit
def load_vectors(starts, live, S: tl.constexpr):
    return load_rows(starts[:, None] + tl.arange(0, S.PADDED_DIM)[None, :], live, S)


@triton.jit
def load_rows(addresses, live, S: tl.constexpr):
    """[rows, PADDED_DIM]. Dead rows and the padding read as zero."""
    dim = tl.arange(0, S.PADDED_DIM)[None, :]
    if live is None and S.DIM == S.PADDED_DIM:
        tile = tl.load(addresses)
    elif live is None:
        tile = tl.load(addresses, mask=dim < S.DIM, other=0.0)
    else:
        tile = tl.load(addresses, mask=live[:, None] & (dim < S.DIM), other=0.0)
    return tile


@triton.jit
def store_vectors(starts, tile, live, S: tl.constexpr):
    dim = tl.arange(0, S.PADDED_DIM)[None, :]
    tl.store(starts[:, None] + dim, tile, mask=live[:, None] & (dim < S.DIM))


@triton.jit
def store_output(out, lse, token, head, live, attended, log_sum, S: tl.constexpr):
    """`out` is contiguous (tokens, heads, DIM), and `lse` is (tokens, heads) or None."""
    row = token.to(tl.int64) * (S.KV_HEADS * S.GROUP) + head
    store_vectors(out + row * S.DIM, narrow(attended, out.dtype.element_ty), live, S)
    if lse is not None:
        tl.store(lse + row, log_sum, mask=live)
