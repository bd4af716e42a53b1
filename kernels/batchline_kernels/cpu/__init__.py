"""The CPU backend: the kernels' signatures on Numba.

The fast path covers causal float32 attention with GQA, a window and a quantised cache. Anything else
goes to the reference, with a warning that names the reason.
"""

import math
import warnings
from typing import Any, Unpack

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.cpu.cache_write import scatter_quantised_rows, scatter_rows
from batchline_kernels.cpu.decode import decode
from batchline_kernels.cpu.prefill import prefill
from batchline_kernels.cpu.simd import LANES
from batchline_kernels.options import DecodeOptions, Features, Options, PagedOptions, Result
from batchline_kernels.validation import QUANTISED_LIMIT, check_paged, check_ragged, check_write

__all__ = ["chunked_prefill", "paged_decode", "ragged_prefill", "write_kv"]


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[Options],
) -> Result:
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    features = check_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    k, v = k.contiguous(), v.contiguous()
    if _needs_reference(q, k, v, features):
        return reference.ragged_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    # Packed keys are a cache of one-token blocks, in order.
    offsets = _integers(cu_seqlens_k)
    layout = (np.arange(len(k), dtype=np.int32), offsets, np.diff(offsets), _integers(cu_seqlens_q))
    return _run(prefill, q, k[:, None], v[:, None], layout, features)


def chunked_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    **options: Unpack[PagedOptions],
) -> Result:
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, options)
    if _needs_reference(q, k_cache, v_cache, features):
        return reference.chunked_prefill(
            q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, **options
        )
    starts = np.arange(len(block_table), dtype=np.int32) * block_table.shape[1]
    layout = (_integers(block_table).ravel(), starts, _integers(kv_lens), _integers(cu_seqlens_q))
    return _run(prefill, q, k_cache, v_cache, layout, features)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, None, options)
    if _needs_reference(q, k_cache, v_cache, features):
        return reference.paged_decode(q, k_cache, v_cache, block_table, kv_lens, **options)
    return _run(decode, q, k_cache, v_cache, (_integers(block_table), _integers(kv_lens)), features)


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
    if not (k.dtype == torch.float32 and k_cache.is_contiguous() and v_cache.is_contiguous()):
        return reference.write_kv(
            k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, check=check
        )
    check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, check)
    for rows, cache, scales in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scales is None:
            scatter_rows(_by_slot(cache), _floats(rows), slots.numpy())
        else:
            codes, limit = _by_slot(cache.view(torch.uint8)), QUANTISED_LIMIT[cache.dtype]
            scatter_quantised_rows(
                codes,
                _by_slot(scales),
                _floats(rows),
                slots.numpy(),
                limit,
                cache.is_floating_point(),
            )


def follow_torch_threads() -> int:
    """Give Numba PyTorch's thread count, so that one setting governs a whole forward pass."""
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads


def _needs_reference(q: Tensor, k: Tensor, v: Tensor, features: Features) -> bool:
    if q.device.type != "cpu":
        raise ValueError(f"q is on {q.device}, but the CPU backend takes CPU tensors")
    gaps = {
        "dtypes other than float32": q.dtype != torch.float32,
        f"head sizes that are not a multiple of {LANES}": q.shape[2] % LANES != 0,
        "a strided cache": not (k.is_contiguous() and v.is_contiguous()),
        "attention that is not causal": features.lookahead != 0,
        "softcap": features.softcap is not None,
        "ALiBi": features.alibi_slopes is not None,
        "sinks": features.sinks is not None,
        "LSE output": features.return_lse,
    }
    gap = next((name for name, applies in gaps.items() if applies), None)
    if gap:
        warnings.warn(
            f"the CPU backend has no fast path for {gap}, and uses the reference", stacklevel=3
        )
    return gap is not None


def _integers(tensor: Tensor) -> NDArray[np.int32]:
    return np.ascontiguousarray(tensor.numpy(), np.int32)


def _floats(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no FP8, so those caches travel as their uint8 codes."""
    return (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).numpy(
        force=True
    )


def _by_slot(paged: Tensor) -> NDArray[Any]:
    return paged.numpy().reshape(-1, *paged.shape[2:])


def _run(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...], features: Features
) -> Tensor:
    out = torch.empty(q.shape, dtype=q.dtype)
    scales = (
        np.empty(0, np.float32) if x is None else _floats(x).ravel()
        for x in (features.k_scale, features.v_scale)
    )
    window, unit = min(features.window or 2**30, 2**30), np.float32(features.scale / math.log(2))
    threads = follow_torch_threads()
    kernel(
        out.numpy(),
        _floats(q.contiguous()),
        _floats(k),
        _floats(v),
        *scales,
        *layout,
        window,
        unit,
        threads,
    )
    return out
