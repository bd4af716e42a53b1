"""Stands in for FlashInfer 0.7.8. Its parameters are those of the real ones that we pass."""

import torch
from torch.nn.utils.rnn import pad_sequence

from support.peer_attention import cached_attention, packed_attention


class BatchPrefillWithRaggedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8

    def plan(
        self,
        qo_indptr,
        kv_indptr,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        *,
        causal=False,
        q_data_type="float16",
        kv_data_type=None,
    ):
        self._arguments = (qo_indptr, kv_indptr, causal)
        self._q = ((num_qo_heads, head_dim_qk), q_data_type)
        self._k = ((num_kv_heads, head_dim_qk), kv_data_type)

    def run(self, q, k, v):
        assert (q.shape[1:], q.dtype) == self._q
        assert (k.shape[1:], k.dtype) == self._k
        return packed_attention(q, k, v, *self._arguments)


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal=False,
        q_data_type="float16",
        kv_data_type=None,
    ):
        assert 1 <= paged_kv_last_page_len.min() <= paged_kv_last_page_len.max() <= page_size
        pages = paged_kv_indptr.diff()
        table = pad_sequence(paged_kv_indices.split(pages.tolist()), batch_first=True)
        kv_lens = (pages - 1) * page_size + paged_kv_last_page_len
        self._arguments = (table, kv_lens, qo_indptr, causal)
        self._q = ((num_qo_heads, head_dim_qk), q_data_type)
        self._k = ((page_size, num_kv_heads, head_dim_qk), kv_data_type)

    def run(self, q, paged_kv_cache):
        k, v = paged_kv_cache
        assert (q.shape[1:], q.dtype) == self._q
        assert (k.shape[1:], k.dtype) == self._k
        return cached_attention(q, k, v, *self._arguments)


class BatchDecodeWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, *, use_tensor_cores=False, backend="auto"):
        self._prefill = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer)

    def plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        *,
        q_data_type="float16",
        kv_data_type=None,
    ):
        self._prefill.plan(
            qo_indptr=torch.arange(len(indptr), dtype=torch.int32),
            paged_kv_indptr=indptr,
            paged_kv_indices=indices,
            paged_kv_last_page_len=last_page_len,
            num_qo_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim_qk=head_dim,
            page_size=page_size,
            causal=True,
            q_data_type=q_data_type,
            kv_data_type=kv_data_type,
        )

    def run(self, q, paged_kv_cache):
        return self._prefill.run(q, paged_kv_cache)
