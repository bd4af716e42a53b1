"""The four public functions. Each checks its arguments, and calls Numba or the reference."""

import warnings
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.cpu.attention import Attention, attention_calls
from batchline_kernels.cpu.attention_plan import Heads, Mask, list_chunks, make_plan
from batchline_kernels.cpu.kernel import ABSENT_INDICES
from batchline_kernels.cpu.machine import CONVERTS_FLOAT16
from batchline_kernels.cpu.program import run
from batchline_kernels.cpu.rowwise import WriteKv
from batchline_kernels.options import ChunkOptions, DecodeOptions, Features, Options, Result
from batchline_kernels.validation import check_paged, check_ragged, check_write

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
    return _attend(*paged, offsets=range(len(q) + 1), features=features)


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
    if slots.numpy().max(initial=-1) >= k_cache.shape[0] * k_cache.shape[1]:
        raise ValueError("slots must be below the number of slots in the cache")
    k = _with_dense_rows(k)
    v = _with_dense_rows(v)
    write = WriteKv(
        k=k,
        v=v,
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        slots=slots.contiguous(),
        tokens=len(k),
        k_cache=k_cache,
        v_cache=v_cache,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    run(write.call())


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
    heads = Heads(queries=query_heads, kv=k_cache.shape[2], dim=dim)
    mask = Mask.of(window=features.window, lookahead=features.lookahead)
    parents = features.parents
    chunks = list_chunks(
        offsets, kv_lens.tolist(), table_starts, None if parents is None else parents.tolist()
    )
    queries = _with_dense_rows(q.float())
    out = torch.empty(q.shape, dtype=torch.float32)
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
    if not (k.is_contiguous() and v.is_contiguous()):
        return "a strided cache"
    if features is None:
        return None
    if rows.shape[-1] % HEAD_MULTIPLE:
        return f"head sizes that are not a multiple of {HEAD_MULTIPLE}"
    if features.softcap is not None:
        return "softcap"
    return None if features.alibi_slopes is None else "ALiBi"
