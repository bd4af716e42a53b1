"""What the stand-ins in peers/ compute with: the reference, on a peer's layout."""

import torch

from batchline_kernels import reference


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    return reference.ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)


def cached_attention(q, k, v, table, kv_lens, cu_seqlens_q, causal, **options):
    """Without a table, each sequence has one row of the cache."""
    if table is None:
        table = torch.arange(len(k), dtype=torch.int32)[:, None]
    assert table.dtype == kv_lens.dtype == cu_seqlens_q.dtype == torch.int32
    assert causal, "the stand-ins have only causal attention over a cache"
    return reference.chunked_prefill(q, k, v, table, kv_lens, cu_seqlens_q, **options)
