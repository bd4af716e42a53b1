"""flash-attn 2.8's two inference functions, forward only, on Batchline's kernels."""

import torch
from einops import rearrange
from torch import Tensor

import batchline_kernels as kernels
from batchline_kernels.options import Options, Result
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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Packed attention; with `block_table`, k and v are paged caches.

    The grid follows the total token count, so the two maximum lengths are not needed, and the
    result is always deterministic. `return_attn_probs` gives (out, LSE, an empty tensor), as
    flash-attn does without dropout.
    """
    if dropout_p:
        raise ValueError(f"dropout_p={dropout_p} is not supported: these kernels are for inference")
    _refuse_gradients(q=q, k=k, v=v)
    options = _options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=return_attn_probs,
    )
    if block_table is None:
        result = kernels.ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        expect("cu_seqlens_k", cu_seqlens_k, (len(cu_seqlens_q),), INDICES, q)
        result = kernels.chunked_prefill(
            q,
            k_cache=k,
            v_cache=v,
            block_table=block_table,
            kv_lens=cu_seqlens_k.diff(),
            cu_seqlens_q=cu_seqlens_q,
            **options,
        )
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, _flash_lse(lse), q.new_empty(0)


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
) -> Result:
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
    _, block_size, kv_heads, dim = k_cache.shape
    table = _block_table(q, k_cache, block_table, cache_batch_idx)
    capacity = table.shape[1] * block_size

    if k is None and v is None:
        lengths = _lengths(cache_seqlens, q, capacity, new_tokens=0)
    else:
        k = expect("k", k, (batch, "new tokens", kv_heads, dim), (q.dtype,), q)
        v = expect("v", v, k.shape, (q.dtype,), q)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is needed to append k and v")
        new_tokens = k.shape[1]
        lengths = _lengths(cache_seqlens, q, capacity, new_tokens)
        slots = _next_slots(table, block_size, lengths, new_tokens)
        kernels.write_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)
        lengths = lengths + new_tokens

    options = _options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=return_softmax_lse,
    )
    if queries == 1:
        result = kernels.paged_decode(
            q[:, 0],
            k_cache=k_cache,
            v_cache=v_cache,
            block_table=table,
            kv_lens=lengths,
            num_splits=num_splits or None,
            **options,
        )
    elif num_splits > 1:
        result = _decode_each_query(
            q,
            k_cache=k_cache,
            v_cache=v_cache,
            table=table,
            lengths=lengths,
            num_splits=num_splits,
            options=options,
        )
    else:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
        result = kernels.chunked_prefill(
            q.flatten(0, 1),
            k_cache=k_cache,
            v_cache=v_cache,
            block_table=table,
            kv_lens=lengths,
            cu_seqlens_q=offsets,
            **options,
        )
    if isinstance(result, Tensor):
        return result.view(q.shape)
    out, lse = result
    lse = rearrange(lse, "head (batch query) -> batch head query", batch=batch, query=queries)
    return out.view(q.shape), _flash_lse(lse).contiguous()


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_lse: bool,
) -> Options:
    left, right = window_size
    return Options(
        scale=softmax_scale,
        causal=causal,
        window=left + 1 if left >= 0 else None,
        lookahead=right if right >= 0 and not causal else None,
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        return_lse=return_lse,
    )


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
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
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


def _lengths(
    cache_seqlens: int | Tensor | None,
    q: Tensor,
    capacity: int,
    new_tokens: int,
) -> Tensor:
    """Each sequence's length before the new tokens. None stands for a full cache."""
    if isinstance(cache_seqlens, Tensor):
        return expect("cache_seqlens", cache_seqlens, (len(q),), INDICES, q)
    length = capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= length <= capacity - new_tokens:
        raise ValueError(
            f"cache_seqlens={length} and the new keys must fit the cache's {capacity} slots"
        )
    return torch.full((len(q),), length, dtype=torch.int32, device=q.device)


def _next_slots(table: Tensor, block_size: int, lengths: Tensor, new_tokens: int) -> Tensor:
    position = lengths.long()[:, None] + torch.arange(new_tokens, device=table.device)
    block = table.gather(1, position // block_size).long()  # (batch, new tokens)
    return (block * block_size + position % block_size).flatten()


def _decode_each_query(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    num_splits: int,
    options: Options,
) -> Result:
    """Only decode splits keys, so each query becomes a sequence that ends at its last key."""
    batch, queries = q.shape[:2]
    slopes = options["alibi_slopes"]
    lengths = lengths.repeat_interleave(queries)
    if options["causal"]:
        later_queries = torch.arange(queries - 1, -1, -1, device=q.device).repeat(batch)
        lengths = (lengths - later_queries).clamp(min=0)
    elif slopes is not None or options["window"] is not None or options["lookahead"] is not None:
        raise ValueError(
            "num_splits above 1 with several queries needs causal=True to use a window or ALiBi"
        )
    if slopes is not None and slopes.ndim == 2:
        options = options | {"alibi_slopes": slopes.repeat_interleave(queries, 0)}
    return kernels.paged_decode(
        q.flatten(0, 1),
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=table.repeat_interleave(queries, 0),
        kv_lens=lengths,
        num_splits=num_splits,
        **options,
    )
