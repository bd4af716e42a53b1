"""The public functions. Each checks its arguments, and calls Numba or the reference."""

import warnings
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.cpu.attention import Attention, attention_calls
from batchline_kernels.cpu.attention_plan import Heads, Mask, list_chunks, make_plan
from batchline_kernels.cpu.kernel import ABSENT_INDICES, Call
from batchline_kernels.cpu.machine import CONVERTS_FLOAT16
from batchline_kernels.cpu.program import run
from batchline_kernels.cpu.rowwise import WriteCache
from batchline_kernels.options import (
    UNBOUNDED,
    ChunkOptions,
    DecodeOptions,
    Features,
    LatentOptions,
    Options,
    Result,
)
from batchline_kernels.validation import (
    check_latent,
    check_latent_write,
    check_paged,
    check_ragged,
    check_write,
)

HEAD_MULTIPLE = 16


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
    features = check_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    k = k.contiguous()
    v = v.contiguous()
    if _falls_back(q, k, v, features):
        return reference.ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    # Packed keys are a cache of one-token blocks, in order.
    return _attend(
        q=q,
        k_cache=k[:, None],
        v_cache=v[:, None],
        table=torch.arange(len(k), dtype=torch.int32),
        kv_lens=cu_seqlens_k.diff(),
        offsets=cu_seqlens_q.tolist(),
        features=features,
        table_starts=cu_seqlens_k.tolist(),
    )


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[ChunkOptions],
) -> Result:
    paged = (q, k_cache, v_cache, block_table, kv_lens)
    features = check_paged(*paged, cu_seqlens_q, options)
    if _falls_back(q, k_cache, v_cache, features):
        return reference.chunked_prefill(*paged, cu_seqlens_q, **options)
    return _attend(*paged, offsets=cu_seqlens_q.tolist(), features=features)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    paged = (q, k_cache, v_cache, block_table, kv_lens)
    features = check_paged(*paged, cu_seqlens_q=None, options=options)
    if _falls_back(q, k_cache, v_cache, features):
        return reference.paged_decode(*paged, **options)
    if features.selected_blocks is not None:
        return _attend_to_selected(*paged, features.selected_blocks, features)
    return _attend(*paged, offsets=range(len(q) + 1), features=features)


def latent_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    value_dim: int,
    **options: Unpack[LatentOptions],
) -> Result:
    latent = (q, kv_cache, block_table, kv_lens)
    call = check_latent(*latent, value_dim, options)
    # A value is read in whole vectors, and what that takes from the rest of its key is dropped.
    v_cache = call.k_cache[..., : -(-value_dim // HEAD_MULTIPLE) * HEAD_MULTIPLE]
    if _falls_back(q, call.k_cache, v_cache, call.features):
        return reference.latent_decode(*latent, value_dim=value_dim, **options)
    offsets = range(len(q) + 1) if call.cu_seqlens_q is None else call.cu_seqlens_q.tolist()
    result = _attend(q, call.k_cache, v_cache, block_table, kv_lens, offsets, call.features)
    if isinstance(result, Tensor):
        return result[..., :value_dim].contiguous()
    out, lse = result
    return out[..., :value_dim].contiguous(), lse


def write_latent(
    latents: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    kv_scale: Tensor | None = None,
    check: bool = False,
) -> None:
    rows, cache, scales = check_latent_write(latents, kv_cache, slots, kv_scale, check)
    if _falls_back(rows, cache, cache):
        reference.write_latent(latents, kv_cache, slots, kv_scale=kv_scale)
        return
    run(_write_call(rows, cache, scales, slots))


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
    if _falls_back(k, k_cache, v_cache):
        reference.write_kv(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
        return
    run(_write_call(k, k_cache, k_scale, slots), _write_call(v, v_cache, v_scale, slots))


def covers_cache(cache: Tensor) -> bool:
    """Return whether causal attention over this cache has a fast path."""
    return _unsupported(cache, cache, cache, Features(scale=1.0)) is None


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    kv_lens: Tensor,
    offsets: Sequence[int],
    features: Features,
    table_starts: Sequence[int] | None = None,
) -> Result:
    """Attend in float32. Each sequence has a row of `table`, unless `table_starts` is given."""
    if table_starts is None:
        seqs, width = table.shape
        table_starts = [seq * width for seq in range(seqs)]
    tokens, query_heads, dim = q.shape
    heads = Heads(queries=query_heads, kv=k_cache.shape[2], dim=dim, value_dim=v_cache.shape[3])
    mask = Mask.of(window=features.window, lookahead=features.lookahead)
    parents = features.parents
    chunks = list_chunks(
        offsets, kv_lens.tolist(), table_starts, None if parents is None else parents.tolist()
    )
    queries = _with_dense_rows(q.float())
    out = torch.empty(tokens, query_heads, heads.value_dim, dtype=torch.float32)
    lse = torch.empty(query_heads, tokens, dtype=torch.float32) if features.return_lse else None
    attention = Attention(
        out=out,
        q=queries,
        q_stride=queries.stride(0),
        k=k_cache,
        v=v_cache,
        table=table.int().contiguous(),
        parents=ABSENT_INDICES if parents is None else parents.int().contiguous(),
        scale=float(features.scale),
        k_scale=features.k_scale,
        v_scale=features.v_scale,
        sinks=None if features.sinks is None else features.sinks.float().contiguous(),
        lse=lse,
        lse_stride=tokens,
    )
    run(*attention_calls(attention, make_plan(chunks, heads, mask), heads, mask))
    out = out.to(q.dtype)
    return out if lse is None else (out, lse)


def _attend_to_selected(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    selected: Tensor,
    features: Features,
) -> Result:
    """Take each KV head for a sequence of its own, whose table lists its keys one at a time."""
    seqs, heads, dim = q.shape
    _, block_size, kv_heads, _ = k_cache.shape
    selected = selected.sort().values.long()
    position = selected[..., None] * block_size + torch.arange(block_size)
    behind = kv_lens.view(seqs, 1, 1, 1) - position  # the newest key is 1 behind
    seen = (position >= 0) & (behind >= 1) & (behind <= (features.window or UNBOUNDED))
    seq, head, entry, offset = seen.nonzero(as_tuple=True)
    slots = block_table[seq, selected[seq, head, entry]].long() * block_size + offset
    counts = seen.sum((2, 3)).flatten()

    def by_vector(scales: Tensor | None) -> Tensor | None:
        return None if scales is None else scales.view(-1, 1, 1)

    out, lse = _attend(
        q=q.float().reshape(seqs * kv_heads, heads // kv_heads, dim),
        k_cache=k_cache.view(-1, 1, 1, dim),
        v_cache=v_cache.view(-1, 1, 1, v_cache.shape[3]),
        table=slots * kv_heads + head,
        kv_lens=counts,
        offsets=range(len(counts) + 1),
        features=Features(
            scale=features.scale,
            k_scale=by_vector(features.k_scale),
            v_scale=by_vector(features.v_scale),
            return_lse=True,
        ),
        table_starts=(counts.cumsum(0) - counts).tolist(),
    )
    out = out.view(seqs, heads, v_cache.shape[3])
    lse = lse.T.reshape(seqs, heads)
    if features.sinks is not None:
        with_sink = torch.logaddexp(lse, features.sinks.float())
        out *= (lse - with_sink).exp().nan_to_num()[..., None]
        lse = with_sink
    return (out.to(q.dtype), lse.T.contiguous()) if features.return_lse else out.to(q.dtype)


def _write_call(rows: Tensor, cache: Tensor, scales: Tensor | None, slots: Tensor) -> Call:
    if slots.numpy().max(initial=-1) >= cache.shape[0] * cache.shape[1]:
        raise ValueError("slots must be below the number of slots in the cache")
    rows = _with_dense_rows(rows)
    return WriteCache(rows, rows.stride(0), slots.contiguous(), len(rows), cache, scales).call()


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Return a (tokens, heads, dim) tensor, copied only if it is not contiguous within a token."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


def _falls_back(rows: Tensor, k: Tensor, v: Tensor, features: Features | None = None) -> bool:
    """Return whether a call must go to the reference, and if so warn its caller."""
    if reason := _unsupported(rows, k, v, features):
        message = f"the CPU backend has no fast path for {reason}, and uses the reference"
        warnings.warn(message, stacklevel=3)
    return reason is not None


def _unsupported(rows: Tensor, k: Tensor, v: Tensor, features: Features | None) -> str | None:
    """Return what the fast path lacks for these queries, or without `features` for this write."""
    if not rows.is_cpu:
        raise ValueError(f"the tensors are on {rows.device}, but the CPU backend takes CPU tensors")
    if rows.dtype == torch.float64:
        return "float64"
    if rows.dtype == torch.float16 and not CONVERTS_FLOAT16:
        return "float16 on a CPU without F16C"
    is_latent = features is not None and v.stride() == k.stride()  # a value starts its key
    if not (k.is_contiguous() and (v.is_contiguous() or is_latent)):
        return "a strided cache"
    if features is None:
        return None
    if k.shape[-1] % HEAD_MULTIPLE or v.shape[-1] % HEAD_MULTIPLE:
        return f"head sizes that are not a multiple of {HEAD_MULTIPLE}"
    if features.score_mod is not None:
        return "score_mod"
    if features.softcap is not None:
        return "softcap"
    return None if features.alibi_slopes is None else "ALiBi"
