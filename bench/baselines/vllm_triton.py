"""vLLM's Triton kernel, `unified_attention`, launched as vLLM 0.35.0's Triton backend does."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TypeVar
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.interface import Baseline, Candidate, import_peer, paged, refuse_options
from batchline_kernels.verification.cases import Case, Pages

MODULE = "vllm.v1.attention.ops.triton_unified_attention"
PAGE_SIZES = (16, 128)  # its backend takes multiples of the first
# Its backend cuts each context into SEGMENTS while sequences x KV heads is at most SPLIT_PROGRAMS.
SPLIT_PROGRAMS = 128
SEGMENTS = 16
MAX_KEY_TILE = 128
QUANTISED_MODES = {torch.int8: "INT8_PER_TOKEN_HEAD", torch.float8_e4m3fn: "FP8_PER_TOKEN_HEAD"}

Figure = TypeVar("Figure")


def vllm_call(case: Case, max_split_seqs: int | None = None) -> Callable[[], Tensor]:
    """Return a call that only launches the kernel. Packed keys are paged beforehand.

    No tensor is read, so the case may be one of shapes only. `max_split_seqs` replaces its
    backend's rule for the largest decode batch whose contexts are cut up.
    """
    refuse_options(case, supported=("window", "k_scale", "v_scale"))
    vllm = _import_kernel()
    if case.pages is None:
        case = _with_page_size(case, PAGE_SIZES[0])
    assert case.pages is not None
    _, heads, dim = case.q.shape
    _, page_size, kv_heads, _ = case.k.shape
    # It looks up the pages of a whole key tile without a mask, so the table needs spare columns.
    table = F.pad(case.pages.block_table, (0, -(-MAX_KEY_TILE // page_size)))
    window = case.options.get("window")
    if max_split_seqs is None:
        max_split_seqs = SPLIT_PROGRAMS // kv_heads
    segment_maxima = case.q.new_empty((max_split_seqs, heads, SEGMENTS), dtype=torch.float32)
    padded_dim = 1 << (dim - 1).bit_length()
    out = case.q.new_empty(case.q.shape)
    launch = partial(
        vllm.unified_attention,
        q=case.q,
        k=case.k,
        v=case.v,
        out=out,
        cu_seqlens_q=case.cu_seqlens_q,
        max_seqlen_q=max(case.q_lens),
        seqused_k=case.pages.kv_lens,
        max_seqlen_k=max(case.kv_lens),
        softmax_scale=dim**-0.5,
        causal=True,
        window_size=(-1, -1) if window is None else (window - 1, 0),
        block_table=table,
        softcap=0.0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=max_split_seqs,
        num_par_softmax_segments=SEGMENTS,
        softmax_segm_output=segment_maxima.new_empty((*segment_maxima.shape, padded_dim)),
        softmax_segm_max=segment_maxima,
        softmax_segm_expsum=torch.empty_like(segment_maxima),
        kv_quant_mode=vllm.KVQuantMode[QUANTISED_MODES.get(case.k.dtype, "NONE")],
        k_scale_cache=case.options.get("k_scale"),
        v_scale_cache=case.options.get("v_scale"),
    )

    def call() -> Tensor:
        launch()
        return out

    return call


def vllm_candidates(case: Case) -> Iterator[Candidate]:
    # Paging again would dequantise the cache.
    page_sizes = (None,) if case.k.dtype in QUANTISED_MODES else PAGE_SIZES
    for page_size in page_sizes:
        yield partial(_baseline, case, page_size, always_split=False)
        if case.kernel == "paged_decode":
            yield partial(_baseline, case, page_size, always_split=True)


def where_installed(figures: Iterable[Figure]) -> Iterator[Figure]:
    """Yield vLLM's figures if it is installed. A fault in vLLM is printed, and fails no report."""
    try:
        _import_kernel()
        print(f"vLLM {import_peer('vllm').__version__}'s Triton kernel, held to no target:")
        yield from figures
    except Exception as error:
        print(f"vLLM's Triton kernel is left out: {type(error).__name__}: {error}")


def _baseline(case: Case, page_size: int | None, always_split: bool) -> Baseline:
    if page_size is not None:
        case = _with_page_size(case, page_size)
    call = vllm_call(case, max_split_seqs=len(case.q_lens) if always_split else None)
    setting = f"page_size={case.k.shape[1]} always_split={always_split}"
    return Baseline(call, setting=setting)


def _with_page_size(case: Case, page_size: int) -> Case:
    cache = paged(case, page_size)
    return replace(case, k=cache.k, v=cache.v, pages=Pages(cache.table, cache.kv_lens))


def _import_kernel() -> ModuleType:
    if torch.cuda.is_available():
        return import_peer(MODULE)
    # Finding no GPU, vLLM swaps Triton for a dummy, unless this says that none is expected.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        return import_peer(MODULE)
