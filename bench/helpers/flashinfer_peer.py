"""FlashInfer's batch wrappers, called as the sources of flashinfer-python 0.7.8 define them."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from batchline_kernels.verification.cases import Case
from helpers.contestant import Candidate, Contestant, Unavailable, import_peer
from helpers.peer_layouts import packed, paged

# On Hopper "auto" takes FlashAttention-3's design for prefill, and "fa2" splits the keys.
BACKENDS = ("auto", "fa2")
PAGE_SIZES = (16, 128)
WORKSPACE_BYTES = 2**28


def flashinfer_candidates(case: Case) -> Iterator[Candidate]:
    flashinfer = import_peer("flashinfer")
    if case.q.is_cuda and case.q.dtype == torch.float32:
        raise Unavailable("it has no float32 kernels")
    for backend in BACKENDS:
        if case.pages is None:
            yield partial(_ragged, flashinfer, case, backend)
        else:
            for page_size in PAGE_SIZES:
                yield partial(_paged, flashinfer, case, backend, page_size)


def _workspace(case: Case) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=case.q.device)


def _ragged(flashinfer: ModuleType, case: Case, backend: str) -> Contestant:
    _, heads, dim = case.q.shape
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(case), backend=backend)
    wrapper.plan(
        qo_indptr=case.cu_seqlens_q,
        kv_indptr=case.cu_seqlens_k,
        num_qo_heads=heads,
        num_kv_heads=case.k.shape[-2],
        head_dim_qk=dim,
        causal=True,
        q_data_type=case.q.dtype,
        kv_data_type=case.q.dtype,
    )
    k, v = packed(case)
    run = partial(wrapper.run, case.q, k, v)
    return Contestant(run, output=run, setting=f"backend={backend}")


def _paged(flashinfer: ModuleType, case: Case, backend: str, page_size: int) -> Contestant:
    _, heads, dim = case.q.shape
    cache = paged(case, page_size)
    pages = torch.arange(len(cache.k), dtype=torch.int32, device=case.q.device)
    last_page_lens = (cache.kv_lens - 1) % page_size + 1
    if case.kernel == "paged_decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            _workspace(case),
            use_tensor_cores=True,  # its advice for grouped queries
            backend=backend,
        )
        wrapper.plan(
            indptr=cache.first_pages,
            indices=pages,
            last_page_len=last_page_lens,
            num_qo_heads=heads,
            num_kv_heads=cache.k.shape[2],
            head_dim=dim,
            page_size=page_size,
            q_data_type=case.q.dtype,
            kv_data_type=case.q.dtype,
        )
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(case), backend=backend)
        wrapper.plan(
            qo_indptr=case.cu_seqlens_q,
            paged_kv_indptr=cache.first_pages,
            paged_kv_indices=pages,
            paged_kv_last_page_len=last_page_lens,
            num_qo_heads=heads,
            num_kv_heads=cache.k.shape[2],
            head_dim_qk=dim,
            page_size=page_size,
            causal=True,
            q_data_type=case.q.dtype,
            kv_data_type=case.q.dtype,
        )
    run = partial(wrapper.run, case.q, (cache.k, cache.v))
    return Contestant(run, output=run, setting=f"backend={backend} page_size={page_size}")
