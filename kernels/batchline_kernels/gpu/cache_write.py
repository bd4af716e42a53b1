"""The KV cache write: scatter keys and values to their slots, quantising if the cache has scales.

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
from batchline_kernels.gpu.launch import as_heads, padded_dim
from batchline_kernels.gpu.records import Shape
from batchline_kernels.gpu.target import check_supported, current_target
from batchline_kernels.validation import QUANTISED_LIMIT, check_write

WRITE_ROWS = 16


@triton.jit
def store_in_cache(tile, cache, head, slot, LIMIT: tl.constexpr, S: tl.constexpr):
    """tile: [ROWS, PADDED_DIM]. A row with a negative slot is skipped."""
    live = slot >= 0
    block = slot // S.BLOCK_SIZE
    place = slot % S.BLOCK_SIZE
    if cache.scales is not None:
        tile = tile.to(tl.float32)
        largest = tl.max(tl.abs(tile), axis=1)  # [ROWS]
        scale = tl.maximum(largest * (1 / LIMIT), 1e-30)
        tl.store(locate_scale(cache, block, place, head, S), scale, mask=live)
        tile = narrow(tl.div_rn(tile, scale[:, None]), cache.data.dtype.element_ty)
    store_vectors(locate(cache, block, place, head), tile, live, S)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def write_kv_kernel(
    k,  # Heads: (num_tokens, KV_HEADS, DIM)
    v,  # as k
    k_cache,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v_cache,  # as k_cache
    slots,  # (num_tokens,)
    num_tokens,
    LIMIT: tl.constexpr,  # the largest magnitude that a quantised cache holds
    S: tl.constexpr,
):
    row = tl.program_id(0) * S.ROWS + tl.arange(0, S.ROWS)  # [ROWS]
    token = row // S.KV_HEADS
    head = row % S.KV_HEADS
    slot = tl.load(slots + token, mask=token < num_tokens, other=-1)
    keys = load_vectors(locate(k, block=None, token=token, head=head), slot >= 0, S)
    store_in_cache(keys, k_cache, head=head, slot=slot, LIMIT=LIMIT, S=S)
    values = load_vectors(locate(v, block=None, token=token, head=head), slot >= 0, S)
    store_in_cache(values, v_cache, head=head, slot=slot, LIMIT=LIMIT, S=S)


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
    tokens, kv_heads, dim = k.shape
    shape = Shape(
        ROWS=WRITE_ROWS,
        KEYS=0,
        EDGE_KEYS=0,
        DIM=dim,
        PADDED_DIM=padded_dim(dim),
        GROUP=1,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=k_cache.shape[1],
    )
    with torch.cuda.device_of(k):
        check_supported("k", k, k_cache, current_target(k))
        if tokens == 0:
            return
        programs = math.ceil(tokens * kv_heads / WRITE_ROWS)
        write_kv_kernel[(programs,)](
            k=as_heads(k),
            v=as_heads(v),
            k_cache=as_heads(k_cache, k_scale),
            v_cache=as_heads(v_cache, v_scale),
            slots=slots.contiguous(),
            num_tokens=tokens,
            LIMIT=QUANTISED_LIMIT.get(k_cache.dtype),
            S=shape,
            enable_fp_fusion=True,
        )
