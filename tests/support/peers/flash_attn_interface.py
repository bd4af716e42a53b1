"""Stands in for FlashAttention-3. Its parameters are those of the real ones that we pass."""

import torch

from support.peer_attention import cached_attention
from support.peers.flash_attn import flash_attn_varlen_func  # noqa: F401  (they are called alike)


def get_scheduler_metadata(
    batch_size,
    max_seqlen_q,
    max_seqlen_k,
    num_heads_q,
    num_heads_kv,
    headdim,
    cache_seqlens,
    qkv_dtype=torch.bfloat16,
    *,
    cu_seqlens_q=None,
    page_size=None,
    causal=False,
    num_splits=0,
):
    """A schedule is valid only for the call that it was made for, so this one describes it."""
    shape = (batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim)
    return shape, qkv_dtype, page_size, causal, num_splits, cache_seqlens.tolist()


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens=None,
    page_table=None,
    cu_seqlens_q=None,
    max_seqlen_q=None,
    causal=False,
    scheduler_metadata=None,
    num_splits=0,
):
    _, heads, dim = q.shape
    _, slots, kv_heads, _ = k_cache.shape
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    assert scheduler_metadata == get_scheduler_metadata(
        batch_size=len(cache_seqlens),
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=slots if page_table is None else slots * page_table.shape[1],
        num_heads_q=heads,
        num_heads_kv=kv_heads,
        headdim=dim,
        cache_seqlens=cache_seqlens,
        qkv_dtype=q.dtype,
        page_size=None if page_table is None else slots,
        causal=causal,
        num_splits=num_splits,
    )
    return cached_attention(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, causal)
