"""Stands in for flash-attn 2.8. Its parameters are those of the real ones that we pass."""

import torch

from support.peer_attention import cached_attention, packed_attention


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal=False
):
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    assert max_seqlen_k >= cu_seqlens_k.diff().max()
    return packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens=None, block_table=None, causal=False, num_splits=0
):
    batch, queries, _, _ = q.shape
    assert block_table is None or k_cache.shape[1] % 256 == 0
    offsets = torch.arange(batch + 1, dtype=torch.int32) * queries
    packed = q.flatten(0, 1)
    out = cached_attention(packed, k_cache, v_cache, block_table, cache_seqlens, offsets, causal)
    return out.view(q.shape)
