"""Stands in for torch 2.11's `torch.nn.attention.varlen`, which has no flag for grouped heads."""

from support.peer_attention import packed_attention


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1)):
    assert max_q >= cu_seq_q.diff().max()
    assert max_k >= cu_seq_k.diff().max()
    return packed_attention(query, key, value, cu_seq_q, cu_seq_k, causal=window_size == (-1, 0))
