"""The KV cache write: scatter new keys and values to their slots, quantising if the cache has scales.

Grid: one flat axis of tiles.
Tile: ROWS (token, KV head) pairs by the head size.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import load_vectors, locate, locate_scale, store_vectors
from batchline_kernels.gpu.casts import narrow
from batchline_kernels.gpu.launch import Shape, check_supported, current_target, heads, padded_dim
from batchline_kernels.validation import QUANTISED_LIMIT, check_write

WRITE_ROWS = 16


@triton.jit
def _write(source, cache, token, head, slot, LIMIT: tl.constexpr, S: tl.constexpr):
    live = slot >= 0
    block, place = slot // S.BLOCK_SIZE, slot % S.BLOCK_SIZE
    tile = load_vectors(locate(source, None, token, head), live, S)
    if cache.scales is not None:
        tile = tile.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(tile), 1) * (1 / LIMIT), 1e-30)
        tl.store(locate_scale(cache, block, place, head, S), scale, live)
        tile = narrow(tl.div_rn(tile, scale[:, None]), cache.data.dtype.element_ty)
    store_vectors(locate(cache, block, place, head), live, tile, S)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def write_kv_kernel(
    k, v, k_cache, v_cache, slots, num_tokens, LIMIT: tl.constexpr, S: tl.constexpr
):
    row = tl.program_id(0) * S.ROWS + tl.arange(0, S.ROWS)
    token, head = row // S.KV_HEADS, row % S.KV_HEADS
    slot = tl.load(slots + token, token < num_tokens, -1)
    _write(k, k_cache, token, head, slot, LIMIT, S)
    _write(v, v_cache, token, head, slot, LIMIT, S)


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    check: bool = False,
) -> None:
    """Store token i of k and v, (tokens, KV heads, dim), at slots[i] = block * block size + offset.

    A negative slot is skipped. An FP8 or INT8 cache gets one scale per token and head.
    """
    check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, check)
    tokens, kv_heads, dim = k.shape
    shape = Shape(WRITE_ROWS, 0, dim, padded_dim(dim), 1, kv_heads, k_cache.shape[1])
    with torch.cuda.device_of(k):
        check_supported("k", k, k_cache, current_target(k))
        if tokens:
            tensors = (
                heads(k),
                heads(v),
                heads(k_cache, k_scale),
                heads(v_cache, v_scale),
                slots.contiguous(),
            )
            write_kv_kernel[(math.ceil(tokens * kv_heads / WRITE_ROWS),)](
                *tensors, tokens, QUANTISED_LIMIT.get(k_cache.dtype), shape
            )
