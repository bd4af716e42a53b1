"""From the fused projection to attention's inputs: the heads' norms, rotary, and the cache write.

Grid: one flat axis of tiles.
Tile: BLOCK_M (token, head) pairs by the head size. A token has query, key and value heads.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.cache_write import store_in_cache
from batchline_kernels.gpu.attention.launch import (
    Shape,
    as_strided,
    load_tile,
    load_vectors,
    padded,
    store_vectors,
)
from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS, padded_dim
from batchline_kernels.layer_reference import Rotation
from batchline_kernels.validation import QUANTISED_LIMIT


@triton.jit
def _load_with_partners(starts, live, rotates, S: tl.constexpr):
    """Load vectors in float32, and the same vectors with their halves swapped."""
    swapped = (tl.arange(0, padded(S.HEAD_DIM)) + S.HEAD_DIM // 2) % S.HEAD_DIM
    vectors = load_vectors(starts, live, S.HEAD_DIM)
    partners = load_tile(starts[:, None] + swapped[None, :], rotates, S.HEAD_DIM)
    return vectors.to(tl.float32), partners.to(tl.float32)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def rotate_and_store_kernel(
    out,  # (num_tokens, heads + KV_HEADS, HEAD_DIM)
    qkv,  # (num_tokens, heads + 2 * KV_HEADS, HEAD_DIM)
    cos,  # (num_tokens, HEAD_DIM)
    sin,  # the same, with its first half negated
    norm_weight,  # (heads + KV_HEADS, HEAD_DIM), or None
    eps,
    k_cache,  # (blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    v_cache,  # as k_cache
    slots,  # (num_tokens,)
    num_tokens,
    NORM_VALUES: tl.constexpr,  # in place, since a prompt's attention reads them from `qkv`
    LIMIT: tl.constexpr,  # the largest magnitude that a quantised cache holds
    S: tl.constexpr,
):
    FIRST_KEY: tl.constexpr = S.GROUP * S.KV_HEADS
    FIRST_VALUE: tl.constexpr = FIRST_KEY + S.KV_HEADS
    row = tl.program_id(0).to(tl.int64) * S.BLOCK_M + tl.arange(0, S.BLOCK_M)  # [BLOCK_M]
    token = row // (FIRST_VALUE + S.KV_HEADS)
    head = row % (FIRST_VALUE + S.KV_HEADS)
    live = token < num_tokens
    rotates = live & (head < FIRST_VALUE)

    starts = qkv + row * S.HEAD_DIM
    given, partners = _load_with_partners(starts, live, rotates, S)  # [BLOCK_M, HEAD_DIM]
    vectors = given
    if norm_weight is not None:
        inverse = tl.rsqrt(tl.sum(given * given, axis=1) / S.HEAD_DIM + eps)[:, None]
        weights = norm_weight + head * S.HEAD_DIM
        gains, partner_gains = _load_with_partners(weights, rotates, rotates, S)
        vectors = given * inverse * gains
        partners = partners * inverse * partner_gains
        if NORM_VALUES:
            given *= inverse
            store_vectors(starts, given, live & ~rotates, S.HEAD_DIM)
    cosines = load_vectors(cos + token * S.HEAD_DIM, rotates, S.HEAD_DIM).to(tl.float32)
    sines = load_vectors(sin + token * S.HEAD_DIM, rotates, S.HEAD_DIM).to(tl.float32)
    rotated = vectors * cosines + partners * sines
    result = tl.where(rotates[:, None], rotated, given).to(out.dtype.element_ty)
    store_vectors(out + (token * FIRST_VALUE + head) * S.HEAD_DIM, result, rotates, S.HEAD_DIM)

    slot = tl.load(slots + token, mask=live & (head >= FIRST_KEY), other=-1)
    key_slot = tl.where(rotates, slot, -1)
    value_slot = tl.where(rotates, -1, slot)
    store_in_cache(result, k_cache, head - FIRST_KEY, key_slot, S.HEAD_DIM, LIMIT, S)
    store_in_cache(result, v_cache, head - FIRST_VALUE, value_slot, S.HEAD_DIM, LIMIT, S)


class RotateAndStore:
    """This is `layer_reference.rotate_and_store`, bound to one layer's cache."""

    def __init__(
        self,
        k_cache: Tensor,
        v_cache: Tensor,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
        heads: int,
        tile_elements: int = ROW_TILE_ELEMENTS,
    ) -> None:
        _, block_size, kv_heads, dim = k_cache.shape
        self._k_cache = as_strided(k_cache, k_scale)
        self._v_cache = as_strided(v_cache, v_scale)
        self._limit = QUANTISED_LIMIT.get(k_cache.dtype)
        self._shape = Shape(
            BLOCK_M=tile_elements // padded_dim(dim),
            HEAD_DIM=dim,
            VALUE_DIM=dim,
            GROUP=heads // kv_heads,
            KV_HEADS=kv_heads,
            BLOCK_SIZE=block_size,
        )

    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        tokens, all_heads, dim = qkv.shape
        shape = self._shape
        out = qkv.new_empty((tokens, all_heads - shape.KV_HEADS, dim))
        rotate_and_store_kernel[(-(-tokens * all_heads // shape.BLOCK_M),)](
            out=out,
            qkv=qkv,
            cos=rotation.cos,
            sin=rotation.sin,
            norm_weight=rotation.norm_weight,
            eps=rotation.eps,
            k_cache=self._k_cache,
            v_cache=self._v_cache,
            slots=slots,
            num_tokens=tokens,
            NORM_VALUES=rotation.norm_values,
            LIMIT=self._limit,
            S=shape,
            enable_fp_fusion=True,
        )
        return out
