"""FlashAttention-2 and 3 as flash-attn 2.8.3 defines them, and FlashInfer 0.7.8."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from baselines.interface import Baseline, Candidate, Unavailable, import_peer, packed, paged
from batchline_kernels.verification.cases import Case

FLASH_PAGE_SIZE = 256  # the smallest that version 2 takes, and whole key tiles for version 3's TMA
OWN_CHOICE = 0  # as `num_splits`
# Version 2's own choice never splits a large batch, however skewed.
FLASH_2_SPLITS = (OWN_CHOICE, 4, 16)
FLASH_3_SPLITS = (OWN_CHOICE, 1)
# On Hopper "auto" takes FlashAttention-3's design for prefill, and "fa2" splits the keys.
FLASHINFER_BACKENDS = ("auto", "fa2")
FLASHINFER_PAGE_SIZES = (16, 128)
WORKSPACE_BYTES = 2**28


def flash_2_candidates(case: Case) -> Iterator[Candidate]:
    flash = import_peer("flash_attn")
    if case.kernel != "paged_decode":
        yield partial(_varlen, flash, case)
    # Only the function for caches splits a context, and it takes equal query lengths.
    if case.pages is not None and len(set(case.q_lens)) == 1:
        for page_size in _page_sizes(case):
            for splits in FLASH_2_SPLITS:
                yield partial(_flash_2_cached, flash, case, page_size, splits)


def flash_3_candidates(case: Case) -> Iterator[Candidate]:
    flash = import_peer("flash_attn_interface")
    if case.kernel != "paged_decode":
        yield partial(_varlen, flash, case)
    for page_size in _page_sizes(case):
        for splits in FLASH_3_SPLITS:
            yield partial(_flash_3_cached, flash, case, page_size, splits)


def _page_sizes(case: Case) -> list[int | None]:
    """Return the page sizes to try. None is a contiguous cache, which suits equal lengths."""
    return [FLASH_PAGE_SIZE, None] if len(set(case.kv_lens)) == 1 else [FLASH_PAGE_SIZE]


def _varlen(flash: ModuleType, case: Case) -> Baseline:
    k, v = packed(case)
    run = partial(
        flash.flash_attn_varlen_func,
        q=case.q,
        k=k,
        v=v,
        cu_seqlens_q=case.cu_seqlens_q,
        cu_seqlens_k=case.cu_seqlens_k,
        max_seqlen_q=max(case.q_lens),
        max_seqlen_k=max(case.kv_lens),
        causal=True,
    )
    return Baseline(run, setting="varlen")


def _flash_2_cached(flash: ModuleType, case: Case, page_size: int | None, splits: int) -> Baseline:
    cache = paged(case, page_size or max(case.kv_lens))
    run = partial(
        flash.flash_attn_with_kvcache,
        q=case.q.unflatten(0, (len(case.q_lens), -1)),
        k_cache=cache.k,
        v_cache=cache.v,
        cache_seqlens=cache.kv_lens,
        block_table=cache.table if page_size else None,
        causal=True,
        num_splits=splits,
    )
    setting = f"page_size={page_size} num_splits={splits}"
    return Baseline(run, setting, repack=lambda out: out.flatten(0, 1))


def _flash_3_cached(flash: ModuleType, case: Case, page_size: int | None, splits: int) -> Baseline:
    cache = paged(case, page_size or max(case.kv_lens))
    _, heads, dim = case.q.shape
    schedule = flash.get_scheduler_metadata(
        batch_size=len(case.q_lens),
        max_seqlen_q=max(case.q_lens),
        max_seqlen_k=cache.table.shape[1] * cache.k.shape[1],  # as the kernel works it out
        num_heads_q=heads,
        num_heads_kv=cache.k.shape[2],
        headdim=dim,
        cache_seqlens=cache.kv_lens,
        qkv_dtype=case.q.dtype,
        cu_seqlens_q=case.cu_seqlens_q,
        page_size=page_size,
        causal=True,
        num_splits=splits,
    )
    run = partial(
        flash.flash_attn_with_kvcache,
        q=case.q,
        k_cache=cache.k,
        v_cache=cache.v,
        cache_seqlens=cache.kv_lens,
        page_table=cache.table if page_size else None,
        cu_seqlens_q=case.cu_seqlens_q,
        max_seqlen_q=max(case.q_lens),
        causal=True,
        scheduler_metadata=schedule,
        num_splits=splits,
    )
    return Baseline(run, setting=f"page_size={page_size} num_splits={splits}")


def flashinfer_candidates(case: Case) -> Iterator[Candidate]:
    flashinfer = import_peer("flashinfer")
    if case.q.is_cuda and case.q.dtype == torch.float32:
        raise Unavailable("it has no float32 kernels")
    for backend in FLASHINFER_BACKENDS:
        if case.pages is None:
            yield partial(_flashinfer_ragged, flashinfer, case, backend)
        else:
            for page_size in FLASHINFER_PAGE_SIZES:
                yield partial(_flashinfer_paged, flashinfer, case, backend, page_size)


def _workspace(case: Case) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=case.q.device)


def _flashinfer_ragged(flashinfer: ModuleType, case: Case, backend: str) -> Baseline:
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
    return Baseline(run, setting=f"backend={backend}")


def _flashinfer_paged(flashinfer: ModuleType, case: Case, backend: str, page_size: int) -> Baseline:
    _, heads, dim = case.q.shape
    cache = paged(case, page_size)
    pages = torch.arange(len(cache.k), dtype=torch.int32, device=case.q.device)
    last_page_lens = (cache.kv_lens - 1) % page_size + 1
    shape = {
        "num_qo_heads": heads,
        "num_kv_heads": cache.k.shape[2],
        "page_size": page_size,
        "q_data_type": case.q.dtype,
        "kv_data_type": case.q.dtype,
    }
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
            head_dim=dim,
            **shape,
        )
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(case), backend=backend)
        wrapper.plan(
            qo_indptr=case.cu_seqlens_q,
            paged_kv_indptr=cache.first_pages,
            paged_kv_indices=pages,
            paged_kv_last_page_len=last_page_lens,
            head_dim_qk=dim,
            causal=True,
            **shape,
        )
    run = partial(wrapper.run, case.q, (cache.k, cache.v))
    return Baseline(run, setting=f"backend={backend} page_size={page_size}")
