"""The oracle: the public functions in plain PyTorch, a sequence at a time, in the inputs' dtype."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, Unpack

import torch
from einops import einsum, rearrange, repeat
from torch import Tensor

from batchline_kernels.options import (
    ChunkOptions,
    DecodeOptions,
    Features,
    LatentOptions,
    Options,
    Result,
    is_triton_function,
)
from batchline_kernels.validation import (
    QUANTISED_LIMIT,
    check_latent,
    check_latent_write,
    check_paged,
    check_parents,
    check_ragged,
    check_write,
)


class Tree(NamedTuple):
    """The tree of one chunk's tokens."""

    depths: Tensor  # (tokens,): zero for a root
    sees: Tensor  # (tokens, tokens): whether the second is the first, or an ancestor of it


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[Options],
) -> Result:
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
    features = check_ragged(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        options=options,
    )
    contexts = ((k[start:end], v[start:end]) for start, end in pairwise(cu_seqlens_k.tolist()))
    return _attend_each(q, cu_seqlens_q.tolist(), contexts, v, features)


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[ChunkOptions],
) -> Result:
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        options=options,
    )
    if features.parents is not None and not q.is_cpu:  # the reference waits for a GPU anyway
        check_parents(features.parents, cu_seqlens_q)
    contexts = _paged_contexts(
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        features=features,
        dtype=q.dtype,
    )
    return _attend_each(q, cu_seqlens_q.tolist(), contexts, v_cache, features)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=None,
        options=options,
    )
    contexts = _paged_contexts(
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        features=features,
        dtype=q.dtype,
    )
    return _attend_each(q, range(len(q) + 1), contexts, v_cache, features)


def latent_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    value_dim: int,
    **options: Unpack[LatentOptions],
) -> Result:
    call = check_latent(q, kv_cache, block_table, kv_lens, value_dim, options)
    offsets = call.cu_seqlens_q
    if offsets is None:
        offsets = torch.arange(len(q) + 1, device=q.device)
    caches = (call.k_cache, call.v_cache)
    return chunked_prefill(q, *caches, block_table, kv_lens, offsets, **call.options)


def write_latent(
    latents: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    kv_scale: Tensor | None = None,
    check: bool = False,
) -> None:
    rows, cache, scales = check_latent_write(latents, kv_cache, slots, kv_scale, check)
    kept = slots >= 0
    _store(rows[kept], cache, scales, slots[kept])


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
    kept = slots >= 0
    _store(k[kept], k_cache, k_scale, slots[kept])
    _store(v[kept], v_cache, v_scale, slots[kept])


def quantise(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return codes and scales. Each head's largest element is scaled to fill `dtype`."""
    rows = rows.float()
    largest = rows.abs().amax(-1)
    scales = (largest * (1 / QUANTISED_LIMIT[dtype])).clamp(min=1e-30)
    scaled = rows / scales[..., None]
    if not dtype.is_floating_point:
        scaled = scaled.round()
    return scaled.to(dtype), scales


def _store(rows: Tensor, cache: Tensor, scales: Tensor | None, slots: Tensor) -> None:
    block_size = cache.shape[1]
    place = (slots // block_size, slots % block_size)
    if scales is None:
        cache[place] = rows
    else:
        cache[place], scales[place] = quantise(rows, cache.dtype)


def _paged_contexts(
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    features: Features,
    dtype: torch.dtype,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gather and dequantise each sequence's keys and values, as (keys, KV heads, dim)."""
    block_size = k_cache.shape[1]
    for blocks, length in zip(block_table, kv_lens.tolist(), strict=True):
        position = torch.arange(length, device=blocks.device)
        place = (blocks[position // block_size], position % block_size)
        k = k_cache[place]
        v = v_cache[place]
        if features.k_scale is not None and features.v_scale is not None:
            k = k.float() * features.k_scale[place][..., None]
            v = v.float() * features.v_scale[place][..., None]
        yield k.to(dtype), v.to(dtype)


def _attend_each(
    q: Tensor,
    offsets: Iterable[int],
    contexts: Iterable[tuple[Tensor, Tensor]],
    values: Tensor,
    features: Features,
) -> Result:
    tokens, heads, _ = q.shape
    block_size = values.shape[1]  # if they are paged
    out = q.new_zeros((tokens, heads, values.shape[-1]))
    lse = q.new_zeros((heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))
    spans = [slice(start, end) for start, end in pairwise(offsets)]
    for seq, (k, v) in enumerate(contexts):
        rows = spans[seq]
        tree = None if features.parents is None else _tree(features.parents[rows])
        out[rows], lse[:, rows] = _attend(q[rows], k, v, seq, block_size, tree, features)
    return (out, lse) if features.return_lse else out


def _tree(parents: Tensor) -> Tree | None:
    """Return the chunk's tree, or None for a chain, which is an ordinary causal chunk."""
    listed = parents.tolist()
    if listed == list(range(-1, len(listed) - 1)):
        return None
    sees = torch.eye(len(listed), dtype=torch.bool)
    for token, parent in enumerate(listed):
        if parent >= 0:
            sees[token] |= sees[parent]
    sees = sees.to(parents.device)
    return Tree(depths=sees.sum(1) - 1, sees=sees)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq: int,
    block_size: int,
    tree: Tree | None,
    features: Features,
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output, (queries, heads, dim), and its LSE, (heads, queries)."""
    # Keys that no query sees may hold anything, and 0 * NaN is NaN.
    first_key = 0 if features.window is None else max(0, len(k) - len(q) - features.window + 1)
    k = k[first_key:]
    v = v[first_key:]
    scores = _scores(q, k, seq, first_key, tree, features)
    if features.selected_blocks is not None:
        key_blocks = (first_key + torch.arange(len(k), device=k.device)) // block_size
        chosen = (features.selected_blocks[seq, :, None] == key_blocks[:, None]).any(-1)
        v = v.where(chosen.T[..., None], 0)
        chosen = repeat(chosen, "kv key -> (kv group) 1 key", group=q.shape[1] // k.shape[1])
        scores = scores.where(chosen, -torch.inf)
    if features.sinks is not None:
        sinks = repeat(features.sinks.to(scores.dtype), "head -> head query 1", query=len(q))
        scores = torch.cat([scores, sinks], dim=-1)

    lse = scores.logsumexp(-1)
    sees_nothing = rearrange(lse == -torch.inf, "head query -> head query 1")
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
    weights = weights[..., : len(k)].to(v.dtype)  # a sink has no value
    weights = weights.unflatten(0, (k.shape[1], -1))
    out = einsum(weights, v, "kv group query key, key kv dim -> query kv group dim")
    return out.flatten(1, 2), lse


def _scores(
    q: Tensor, k: Tensor, seq: int, first_key: int, tree: Tree | None, features: Features
) -> Tensor:
    """Return (heads, queries, keys) scores in float32 or wider, with -inf for unseen keys."""
    groups = q.unflatten(1, (k.shape[1], -1))  # the query heads of each KV head
    scores = einsum(groups, k, "query kv group dim, key kv dim -> kv group query key").flatten(0, 1)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * features.scale
    if features.softcap is not None:
        scores = features.softcap * torch.tanh(scores / features.softcap)

    # The last query lines up with the last key. `behind` is how far a key lies before a query.
    cached = len(k) - len(q)
    query_position = torch.arange(cached, len(k), device=q.device)
    key_position = torch.arange(len(k), device=q.device)
    if tree is not None:
        own_keys = key_position[max(cached, 0) :].clone()
        own_tokens = own_keys - cached
        query_position = cached + tree.depths
        key_position[own_keys] = query_position[own_tokens]
    behind = query_position[:, None] - key_position
    if (slopes := features.alibi_slopes) is not None:
        slopes = slopes[seq] if slopes.ndim == 2 else slopes
        scores = scores - slopes.to(scores.dtype)[:, None, None] * behind.abs()
    if features.score_mod is not None:
        if is_triton_function(features.score_mod):
            raise ValueError("score_mod must be a PyTorch function here, and not a triton.jit one")
        head = torch.arange(len(scores), device=q.device)[:, None, None]
        positions = (first_key + query_position[:, None], first_key + key_position)
        scores = features.score_mod(scores, head, *positions).to(scores).expand_as(scores).clone()
    if tree is not None:
        scores[..., own_keys] = scores[..., own_keys].where(tree.sees[:, own_tokens], -torch.inf)
    if features.lookahead is not None:
        scores = scores.masked_fill(behind < -features.lookahead, -torch.inf)
    if features.window is not None:
        scores = scores.masked_fill(behind >= features.window, -torch.inf)
    return scores
