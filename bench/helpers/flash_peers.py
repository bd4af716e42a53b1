"""FlashAttention-2 and FlashAttention-3, called as flash-attn 2.8.3's sources define them."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from batchline_kernels.verification.cases import Case
from helpers.contestant import Candidate, Contestant, import_peer, repacking
from helpers.peer_layouts import packed, paged

PAGE_SIZE = 256  # the least that version 2 takes, and whole key tiles for version 3's TMA loads
OWN_CHOICE = 0  # as `num_splits`
# Version 2's own choice never splits a large batch, however skewed.
FLASH_2_SPLITS = (OWN_CHOICE, 4, 16)
FLASH_3_SPLITS = (OWN_CHOICE, 1)


class FlashCache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None  # None where each sequence has one contiguous row of the cache
    kv_lens: Tensor
    most_keys: int  # what the kernel takes for the longest sequence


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
    """None is a contiguous cache. Unequal lengths would pad it to the longest."""
    return [PAGE_SIZE, None] if len(set(case.kv_lens)) == 1 else [PAGE_SIZE]


def _cache(case: Case, page_size: int | None) -> FlashCache:
    slots = page_size or max(case.kv_lens)
    cache = paged(case, slots)
    return FlashCache(
        k=cache.k,
        v=cache.v,
        table=cache.table if page_size else None,
        kv_lens=cache.kv_lens,
        most_keys=cache.table.shape[1] * slots,
    )


def _varlen(flash: ModuleType, case: Case) -> Contestant:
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
    return Contestant(run, output=run, setting="varlen")


def _flash_2_cached(
    flash: ModuleType,
    case: Case,
    page_size: int | None,
    splits: int,
) -> Contestant:
    cache = _cache(case, page_size)
    run = partial(
        flash.flash_attn_with_kvcache,
        q=case.q.unflatten(0, (len(case.q_lens), -1)),
        k_cache=cache.k,
        v_cache=cache.v,
        cache_seqlens=cache.kv_lens,
        block_table=cache.table,
        causal=True,
        num_splits=splits,
    )
    setting = f"page_size={page_size} num_splits={splits}"
    return repacking(run, lambda out: out.flatten(0, 1), setting)


def _flash_3_cached(
    flash: ModuleType,
    case: Case,
    page_size: int | None,
    splits: int,
) -> Contestant:
    cache = _cache(case, page_size)
    _, heads, dim = case.q.shape
    schedule = flash.get_scheduler_metadata(
        batch_size=len(case.q_lens),
        max_seqlen_q=max(case.q_lens),
        max_seqlen_k=cache.most_keys,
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
        page_table=cache.table,
        cu_seqlens_q=case.cu_seqlens_q,
        max_seqlen_q=max(case.q_lens),
        causal=True,
        scheduler_metadata=schedule,
        num_splits=splits,
    )
    return Contestant(run, output=run, setting=f"page_size={page_size} num_splits={splits}")
