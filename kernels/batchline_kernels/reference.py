"""The oracle: the kernels' signatures in plain PyTorch, one sequence at a time, in the inputs' dtype."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Unpack

import torch
from einops import einsum, rearrange, repeat
from torch import Tensor

from batchline_kernels.options import DecodeOptions, Features, Options, PagedOptions, Result
from batchline_kernels.validation import QUANTISED_LIMIT, check_paged, check_ragged, check_write


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[Options],
) -> Result:
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    features = check_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    contexts = ((k[start:end], v[start:end]) for start, end in pairwise(cu_seqlens_k.tolist()))
    return _attend_each(q, cu_seqlens_q.tolist(), contexts, features)


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[PagedOptions],
) -> Result:
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, options)
    contexts = _paged_contexts(k_cache, v_cache, block_table, kv_lens, features, q.dtype)
    return _attend_each(q, cu_seqlens_q.tolist(), contexts, features)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, None, options)
    contexts = _paged_contexts(k_cache, v_cache, block_table, kv_lens, features, q.dtype)
    return _attend_each(q, range(len(q) + 1), contexts, features)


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
    check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, check)
    kept, block_size = slots >= 0, k_cache.shape[1]
    place = (slots[kept] // block_size, slots[kept] % block_size)
    for rows, cache, scales in ((k[kept], k_cache, k_scale), (v[kept], v_cache, v_scale)):
        if scales is None:
            cache[place] = rows
        else:
            cache[place], scales[place] = quantise(rows, cache.dtype)


def quantise(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scale each head's vector so that its largest element fills `dtype`. Returns codes and scales."""
    scales = (rows.float().abs().amax(-1) * (1 / QUANTISED_LIMIT[dtype])).clamp(min=1e-30)
    scaled = rows.float() / scales[..., None]
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _paged_contexts(
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    features: Features,
    dtype: torch.dtype,
) -> Iterable[tuple[Tensor, Tensor]]:
    block_size = k_cache.shape[1]
    for blocks, length in zip(block_table, kv_lens.tolist(), strict=True):
        position = torch.arange(length, device=blocks.device)
        place = (blocks[position // block_size], position % block_size)
        k, v = k_cache[place], v_cache[place]
        if features.k_scale is not None and features.v_scale is not None:
            k = k.float() * features.k_scale[place][..., None]
            v = v.float() * features.v_scale[place][..., None]
        yield k.to(dtype), v.to(dtype)


def _attend_each(
    q: Tensor, offsets: Iterable[int], contexts: Iterable[tuple[Tensor, Tensor]], features: Features
) -> Result:
    out = q.new_zeros(q.shape)
    lse = q.new_zeros((q.shape[1], len(q)), dtype=torch.promote_types(q.dtype, torch.float32))
    for seq, ((start, end), (k, v)) in enumerate(zip(pairwise(offsets), contexts, strict=True)):
        out[start:end], lse[:, start:end] = _attend(q[start:end], k, v, seq, features)
    return (out, lse) if features.return_lse else out


def _attend(q: Tensor, k: Tensor, v: Tensor, seq: int, features: Features) -> tuple[Tensor, Tensor]:
    if features.window is not None:  # keys that no query sees may hold anything, and 0 * NaN is NaN
        unseen = max(0, len(k) - len(q) - features.window + 1)
        k, v = k[unseen:], v[unseen:]
    group = q.shape[1] // k.shape[1]
    k, v = (repeat(x, "key kv dim -> key (kv group) dim", group=group) for x in (k, v))
    scores = einsum(q, k, "query head dim, key head dim -> head query key")
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * features.scale
    if features.softcap is not None:
        scores = features.softcap * torch.tanh(scores / features.softcap)

    # The last query lines up with the last key. `behind` is how far a key lies before a query.
    query_position = torch.arange(len(k) - len(q), len(k), device=q.device)
    behind = query_position[:, None] - torch.arange(len(k), device=q.device)
    if (slopes := features.alibi_slopes) is not None:
        slopes = slopes[seq] if slopes.ndim == 2 else slopes
        scores = scores - slopes.to(scores.dtype)[:, None, None] * behind.abs()
    if features.lookahead is not None:
        scores = scores.masked_fill(behind < -features.lookahead, -torch.inf)
    if features.window is not None:
        scores = scores.masked_fill(behind >= features.window, -torch.inf)
    if features.sinks is not None:
        sinks = repeat(features.sinks.to(scores.dtype), "head -> head query 1", query=len(q))
        scores = torch.cat([scores, sinks], dim=-1)

    lse = scores.logsumexp(-1)
    sees_nothing = rearrange(lse == -torch.inf, "head query -> head query 1")
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0)[..., : len(k)]
    return einsum(weights.to(v.dtype), v, "head query key, key head dim -> query head dim"), lse
