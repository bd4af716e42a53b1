"""Loads a tile of keys or values, with as little address arithmetic in the loop as there can be.

A tile begins on a multiple of its width. With a power-of-two block size, a key's place within its
block is then the same in every tile, and since the token stride is a compile-time constant, it
folds into the load instruction. What remains is one multiply-add for each block id.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import load_rows
from batchline_kernels.gpu.records import Place


@triton.jit
def find_keys(origin, first_key, live, KEYS: tl.constexpr, S: tl.constexpr):
    """The `Place` of KEYS keys from `first_key` on. `origin` is that of a `Context`."""
    step = tl.arange(0, KEYS)
    if S.BLOCK_SIZE == 0:  # packed keys have no blocks, and nothing reads this one
        place = Place(block=first_key, base=origin + first_key, step=step)
    elif S.BLOCK_SIZE % KEYS == 0:  # the tile lies within one block
        block = tl.load(origin + first_key // S.BLOCK_SIZE) + tl.zeros_like(step)
        place = Place(block, base=first_key % S.BLOCK_SIZE, step=step)
    elif KEYS % S.BLOCK_SIZE == 0:  # it is whole blocks
        entries = origin + first_key // S.BLOCK_SIZE + step // S.BLOCK_SIZE
        place = Place(_load_each(entries, live), base=first_key * 0, step=step % S.BLOCK_SIZE)
    else:  # each key has its own place, which costs a division
        key = first_key + step
        entries = origin + key // S.BLOCK_SIZE
        place = Place(_load_each(entries, live), base=first_key * 0, step=key % S.BLOCK_SIZE)
    return place


@triton.jit
def load_keys(x, place, kv_head, live, S: tl.constexpr):
    """[KEYS, PADDED_DIM] of K or V, as stored. Offsets are int64."""
    first = x.data + kv_head.to(tl.int64) * x.head_stride
    first += tl.cast(place.base, tl.int64) * x.token_stride
    within = place.step.to(tl.int64)[:, None] * x.token_stride + tl.arange(0, S.PADDED_DIM)[None, :]
    addresses = first + within
    if x.block_stride is not None:
        addresses += (_unsigned(place.block) * x.block_stride)[:, None]
    return load_rows(addresses, live, S)


@triton.jit
def load_scales(x, place, kv_head, live, S: tl.constexpr):
    """[KEYS], of a quantised cache."""
    within = (place.base + place.step) * S.KV_HEADS + kv_head
    return _load_each(
        x.scales + within + _unsigned(place.block) * (S.BLOCK_SIZE * S.KV_HEADS), live
    )


@triton.jit
def _unsigned(block):
    """As int64. Without a sign to extend, it meets its stride in one instruction."""
    return block.to(tl.uint32).to(tl.int64)


@triton.jit
def _load_each(addresses, live):
    return tl.load(addresses) if live is None else tl.load(addresses, mask=live, other=0)
