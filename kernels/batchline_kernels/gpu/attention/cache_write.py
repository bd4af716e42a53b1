"""The KV cache write: scatter keys and values to their slots, quantising if the cache has scales.

Grid: one flat axis of tiles.
Tile: BLOCK_M (token, KV head) pairs by the head size.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Shape,
    StridedTensor,
    as_strided,
    load_vectors,
    locate,
    store_vectors,
)
from batchline_kernels.gpu.tiles import check_supported, current_target, padded_dim
from batchline_kernels.validation import QUANTISED_LIMIT, check_latent_write, check_write

WRITE_ROWS = 16
WRITE_ELEMENTS = 4096  # a large head takes fewer rows


@triton.jit
def store_in_cache(
    tile, cache, head, slot, DIM: tl.constexpr, LIMIT: tl.constexpr, S: tl.constexpr
):
    """Store [BLOCK_M, DIM] in the rows' slots. A row with a negative slot is skipped."""
    live = slot >= 0
    block = slot // S.BLOCK_SIZE
    offset = slot % S.BLOCK_SIZE
    if cache.scales is not None:
        tile = tile.to(tl.float32)
        absmax = tl.max(tl.abs(tile), axis=1)  # [BLOCK_M]
        scale = tl.maximum(absmax * (1 / LIMIT), 1e-30)
        tl.store(cache.scales + slot.to(tl.int64) * S.KV_HEADS + head, scale, mask=live)
        tile = tl.div_rn(tile, scale[:, None])
        if cache.data.dtype.element_ty == tl.int8:
            # A cast would truncate. Adding 1.5 * 2^23 pushes out the fraction, ties to even.
            tile = (tile + 12582912.0) - 12582912.0
    store_vectors(locate(cache, block, offset, head), tile, live, DIM)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def write_kv_kernel(
    k,  # (num_tokens, KV_HEADS, HEAD_DIM)
    v,  # as k with VALUE_DIM, or None for latents
    k_cache,  # (blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    v_cache,  # as k_cache
    slots,  # (num_tokens,)
    num_tokens,
    LIMIT: tl.constexpr,  # the largest magnitude that a quantised cache holds
    S: tl.constexpr,
):
    row = tl.program_id(0) * S.BLOCK_M + tl.arange(0, S.BLOCK_M)  # [BLOCK_M]
    token = row // S.KV_HEADS
    head = row % S.KV_HEADS
    slot = tl.load(slots + token, mask=token < num_tokens, other=-1)
    keys = load_vectors(locate(k, block=None, token=token, head=head), slot >= 0, S.HEAD_DIM)
    store_in_cache(keys, k_cache, head, slot, DIM=S.HEAD_DIM, LIMIT=LIMIT, S=S)
    if S.VALUE_DIM:
        values = load_vectors(locate(v, block=None, token=token, head=head), slot >= 0, S.VALUE_DIM)
        store_in_cache(values, v_cache, head, slot, DIM=S.VALUE_DIM, LIMIT=LIMIT, S=S)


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
    check_write(
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        k_scale=k_scale,
        v_scale=v_scale,
        check=check,
    )
    _launch(k, as_strided(k_cache, k_scale), slots, v, as_strided(v_cache, v_scale))


def write_latent(
    latents: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    kv_scale: Tensor | None = None,
    check: bool = False,
) -> None:
    """Store (tokens, dim) latents in a (blocks, block size, dim) cache, as `write_kv` would."""
    rows, cache, scales = check_latent_write(latents, kv_cache, slots, kv_scale, check)
    _launch(rows, as_strided(cache, scales), slots, v=None, v_cache=None)


def _launch(
    k: Tensor,
    k_cache: StridedTensor,
    slots: Tensor,
    v: Tensor | None,
    v_cache: StridedTensor | None,
) -> None:
    tokens, kv_heads, dim = k.shape
    value_dim = 0 if v is None else v.shape[2]
    widest = max(dim, value_dim)
    check_supported("k", k, k_cache.data, current_target(k), head_size=value_dim and widest)
    if tokens == 0:
        return
    shape = Shape(
        BLOCK_M=max(1, min(WRITE_ROWS, WRITE_ELEMENTS // padded_dim(widest))),
        HEAD_DIM=dim,
        VALUE_DIM=value_dim,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=k_cache.data.shape[1],
    )
    with torch.cuda.device_of(k):
        write_kv_kernel[(math.ceil(tokens * kv_heads / shape.BLOCK_M),)](
            k=as_strided(k),
            v=None if v is None else as_strided(v),
            k_cache=k_cache,
            v_cache=v_cache,
            slots=slots.contiguous(),
            num_tokens=tokens,
            LIMIT=QUANTISED_LIMIT.get(k_cache.data.dtype),
            S=shape,
            enable_fp_fusion=True,
        )
