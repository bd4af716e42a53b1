"""flash-attn 2.8's two inference functions, forward only, on Batchline's kernels."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

import batchline_kernels as kernels
from batchline_kernels.validation import FLOATS, INDICES, expect


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Packed attention; with `block_table`, k and v are paged caches.

    The grid follows the total token count, so the two maximum lengths are not needed, and the result is
    always deterministic. `return_attn_probs` gives (out, LSE, an empty tensor), as flash-attn does
    without dropout.
    """
    if dropout_p:
        raise ValueError(f"dropout_p={dropout_p} is not supported: these kernels are for inference")
    _refuse_gradients(q=q, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    if block_table is None:
        result = kernels.ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        expect("cu_seqlens_k", cu_seqlens_k, (len(cu_seqlens_q),), INDICES, q)
        result = kernels.chunked_prefill(
            q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q, **options
        )
    return (result[0], _flash_lse(result[1]), q.new_empty(0)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the cache in place, then attend. q is (batch, queries, heads, dim)."""
    unsupported = {
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_leftpad": cache_leftpad,
    }
    for name, value in unsupported.items():
        if value is not None:
            raise ValueError(f"{name} is not supported")
    if num_splits < 0:
        raise ValueError(f"num_splits must be 0 (automatic) or more, got {num_splits}")
    expect("q", q, ("batch", "queries", "heads", "head size"), FLOATS, q)
    expect("k_cache", k_cache, ("blocks", "block size", "KV heads", q.shape[3]), (q.dtype,), q)
    batch, queries = q.shape[:2]
    table = _block_table(q, k_cache, block_table, cache_batch_idx)
    capacity = table.shape[1] * k_cache.shape[1]
    appends = k is not None or v is not None
    if appends:
        expect("k", k, (batch, "new tokens", *k_cache.shape[2:]), (q.dtype,), q)
        expect("v", v, () if k is None else k.shape, (q.dtype,), q)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is needed to append k and v")
    if not isinstance(cache_seqlens, Tensor):
        length = capacity if cache_seqlens is None else cache_seqlens
        if not 0 <= length <= capacity - (0 if k is None else k.shape[1]):
            raise ValueError(
                f"cache_seqlens={length} and the new keys must fit the cache's {capacity} slots"
            )
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    expect("cache_seqlens", cache_seqlens, (batch,), INDICES, q)
    if k is not None and v is not None:
        _append(k, v, k_cache, v_cache, table, cache_seqlens)
        cache_seqlens = cache_seqlens + k.shape[1]

    options = _options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse
    )
    context = (k_cache, v_cache, table, cache_seqlens)
    if queries == 1:
        result = kernels.paged_decode(q[:, 0], *context, num_splits=num_splits or None, **options)
    elif num_splits > 1:
        result = _decode_each_query(q, *context, num_splits, options)
    else:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
        result = kernels.chunked_prefill(q.flatten(0, 1), *context, offsets, **options)
    if isinstance(result, Tensor):
        return result.view(q.shape)
    lse = rearrange(result[1], "head (batch query) -> batch head query", batch=batch, query=queries)
    return result[0].view(q.shape), _flash_lse(lse).contiguous()


def _options(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    lse: bool,
) -> dict[str, Any]:
    left, right = window_size
    return {
        "scale": scale,
        "causal": causal,
        "window": left + 1 if left >= 0 else None,
        "lookahead": right if right >= 0 and not causal else None,
        "softcap": softcap or None,
        "alibi_slopes": slopes,
        "return_lse": lse,
    }


def _refuse_gradients(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if torch.is_grad_enabled() and tensor.requires_grad:
            raise ValueError(
                f"{name} requires grad, but there is no backward pass: use torch.no_grad()"
            )


def _flash_lse(lse: Tensor) -> Tensor:
    """flash-attn reports +inf for a row that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _block_table(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> Tensor:
    """A contiguous cache is a paged one with a single long block per sequence."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table")
        expect("block_table", block_table, (len(q), "blocks per sequence"), INDICES, q)
        return block_table
    if cache_batch_idx is not None:
        expect("cache_batch_idx", cache_batch_idx, (len(q),), INDICES, q)
        return cache_batch_idx[:, None]
    if len(k_cache) < len(q):
        raise ValueError(f"k_cache holds {len(k_cache)} sequences, but q has {len(q)}")
    return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]


def _append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor
) -> None:
    block_size = k_cache.shape[1]
    position = lengths.long()[:, None] + torch.arange(k.shape[1], device=k.device)
    slots = table.gather(1, position // block_size).long() * block_size + position % block_size
    kernels.write_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())


def _decode_each_query(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    splits: int,
    options: dict[str, Any],
) -> Any:
    """Only decode splits its keys, so each query becomes a sequence that ends at the last key it sees."""
    queries, slopes = q.shape[1], options["alibi_slopes"]
    lengths = lengths.repeat_interleave(queries)
    if options["causal"]:
        lengths = (
            lengths - torch.arange(queries - 1, -1, -1, device=q.device).repeat(len(q))
        ).clamp(min=0)
    elif slopes is not None or options["window"] is not None or options["lookahead"] is not None:
        raise ValueError(
            "num_splits above 1 with several queries needs causal=True to use a window or ALiBi"
        )
    if slopes is not None and slopes.ndim == 2:
        options = options | {"alibi_slopes": slopes.repeat_interleave(queries, 0)}
    table = table.repeat_interleave(queries, 0)
    return kernels.paged_decode(
        q.flatten(0, 1), k_cache, v_cache, table, lengths, num_splits=splits, **options
    )
