"""From the fused projection to attention's inputs: Q and K norm, rotary, and the cache write.

Grid: one flat axis of tiles.
Tile: ROWS (token, head) pairs by the head size. A token's heads are its queries, keys and values.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import load_rows, load_vectors, store_vectors
from batchline_kernels.gpu.cache_write import store_in_cache
from batchline_kernels.gpu.casts import narrow
from batchline_kernels.gpu.launch import as_heads, padded_dim
from batchline_kernels.gpu.records import Shape
from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS
from batchline_kernels.layer_reference import Rotation
from batchline_kernels.validation import QUANTISED_LIMIT


@triton.jit
def _load_with_partners(starts, live, S: tl.constexpr):
    """Vectors in float32, and the same with their halves swapped."""
    swapped = (tl.arange(0, S.PADDED_DIM) + S.DIM // 2) % S.DIM
    vectors = load_vectors(starts, live, S)
    partners = load_rows(starts[:, None] + swapped[None, :], live, S)
    return vectors.to(tl.float32), partners.to(tl.float32)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def rotate_and_store_kernel(
    out,  # (num_tokens, heads + KV_HEADS, DIM)
    qkv,  # (num_tokens, heads + 2 * KV_HEADS, DIM)
    cos,  # (num_tokens, DIM)
    sin,  # the same, with its first half negated
    norm_weight,  # (heads + KV_HEADS, DIM), or None
    eps,
    k_cache,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v_cache,  # as k_cache
    slots,  # (num_tokens,)
    num_tokens,
    LIMIT: tl.constexpr,  # the largest magnitude that a quantised cache holds
    S: tl.constexpr,
):
    FIRST_KEY: tl.constexpr = S.GROUP * S.KV_HEADS
    FIRST_VALUE: tl.constexpr = FIRST_KEY + S.KV_HEADS
    row = tl.program_id(0).to(tl.int64) * S.ROWS + tl.arange(0, S.ROWS)  # [ROWS]
    token = row // (FIRST_VALUE + S.KV_HEADS)
    head = row % (FIRST_VALUE + S.KV_HEADS)
    live = token < num_tokens
    turns = live & (head < FIRST_VALUE)

    given, partners = _load_with_partners(qkv + row * S.DIM, live, S)  # [ROWS, PADDED_DIM]
    vectors = given
    if norm_weight is not None:
        inverse = tl.rsqrt(tl.sum(given * given, axis=1) / S.DIM + eps)[:, None]
        gains, partner_gains = _load_with_partners(norm_weight + head * S.DIM, turns, S)
        vectors = given * inverse * gains
        partners = partners * inverse * partner_gains
    cosines = load_vectors(cos + token * S.DIM, turns, S).to(tl.float32)
    sines = load_vectors(sin + token * S.DIM, turns, S).to(tl.float32)
    rotated = vectors * cosines + partners * sines
    result = narrow(tl.where(turns[:, None], rotated, given), out.dtype.element_ty)
    store_vectors(out + (token * FIRST_VALUE + head) * S.DIM, result, turns, S)

    slot = tl.load(slots + token, mask=live & (head >= FIRST_KEY), other=-1)
    key_slot = tl.where(turns, slot, -1)
    value_slot = tl.where(turns, -1, slot)
    store_in_cache(result, k_cache, head=head - FIRST_KEY, slot=key_slot, LIMIT=LIMIT, S=S)
    store_in_cache(result, v_cache, head=head - FIRST_VALUE, slot=value_slot, LIMIT=LIMIT, S=S)


class RotateAndStore:
    """Bound to one layer's cache. The arguments are those of `layer_reference.rotate_and_store`."""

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
        self._k_cache = as_heads(k_cache, k_scale)
        self._v_cache = as_heads(v_cache, v_scale)
        self._limit = QUANTISED_LIMIT.get(k_cache.dtype)
        self._shape = Shape(
            ROWS=tile_elements // padded_dim(dim),
            KEYS=0,
            EDGE_KEYS=0,
            DIM=dim,
            PADDED_DIM=padded_dim(dim),
            GROUP=heads // kv_heads,
            KV_HEADS=kv_heads,
            BLOCK_SIZE=block_size,
        )

    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        tokens, all_heads, dim = qkv.shape
        shape = self._shape
        out = qkv.new_empty((tokens, all_heads - shape.KV_HEADS, dim))
        rotate_and_store_kernel[(-(-tokens * all_heads // shape.ROWS),)](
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
            LIMIT=self._limit,
            S=shape,
            enable_fp_fusion=True,
        )
        return out
