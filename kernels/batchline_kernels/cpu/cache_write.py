"""The KV cache write on the CPU. The loops see a cache as (slots, heads, dim)."""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.validation import QUANTISED_LIMIT, check_write


@njit(inline="always")
def _check_slot(slot, cache):
    if slot >= len(cache):
        raise ValueError("slots must be below the number of slots in the cache")


@njit(cache=True, nogil=True)
def _scatter(cache, rows, slots):
    for token, slot in enumerate(slots):
        _check_slot(slot, cache)
        heads = rows.shape[1] if slot >= 0 else 0  # a negative slot is skipped
        for head in range(heads):
            for i in range(rows.shape[2]):
                cache[slot, head, i] = rows[token, head, i]


@njit(inline="always")
def _e4m3_code(value):
    """Rounds to the nearest code, and ties to the even one."""
    bits = np.float32(value).view(np.int32)
    size = bits & 0x7FFFFFFF
    rounded = (size + 0x7FFFF + (size >> 20 & 1)) >> 20
    normal = rounded - ((127 - 7) << 3)  # the exponent's bias goes from 127 to 7
    subnormal = np.int32(np.rint(abs(value) * np.float32(2**9)))
    code = subnormal if abs(value) < np.float32(2**-6) else normal
    sign = bits >> 24 & 0x80
    return code | sign


@njit(cache=True, nogil=True, error_model="numpy")
def _scatter_quantised(cache, scales, rows, slots, limit, is_fp8):
    """As `reference.quantise`. The cache holds its codes as bytes."""
    row = np.empty(rows.shape[2], np.float32)
    bits = row.view(np.int32)
    for token, slot in enumerate(slots):
        _check_slot(slot, cache)
        heads = rows.shape[1] if slot >= 0 else 0  # a negative slot is skipped
        for head in range(heads):
            for i in range(len(row)):
                row[i] = rows[token, head, i]
            largest_bits = 0  # as bits, so that the loop vectorises and a NaN wins
            for i in range(len(row)):
                largest_bits = max(largest_bits, bits[i] & 0x7FFFFFFF)
            largest = np.int32(largest_bits).view(np.float32)
            scale = np.maximum(largest * np.float32(1 / limit), np.float32(1e-30))
            scales[slot, head] = scale
            codes = cache[slot, head]
            for i in range(len(row)):
                scaled = row[i] / scale
                codes[i] = _e4m3_code(scaled) if is_fp8 else np.int32(np.rint(scaled))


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
        reference.write_kv(
            k=k,
            v=v,
            k_cache=k_cache,
            v_cache=v_cache,
            slots=slots,
            k_scale=k_scale,
            v_scale=v_scale,
            check=check,
        )
        return
    check_write(
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        k_scale=k_scale,
        v_scale=v_scale,
        check=check,
    )
    _write(k, k_cache, k_scale, slots)
    _write(v, v_cache, v_scale, slots)


def _write(rows: Tensor, cache: Tensor, scales: Tensor | None, slots: Tensor) -> None:
    if scales is None:
        _scatter(_by_slot(cache), rows.numpy(force=True), slots.numpy())
        return
    _scatter_quantised(
        cache=_by_slot(cache.view(torch.uint8)),
        scales=_by_slot(scales),
        rows=rows.numpy(force=True),
        slots=slots.numpy(),
        limit=QUANTISED_LIMIT[cache.dtype],
        is_fp8=cache.is_floating_point(),
    )


def _by_slot(paged: Tensor) -> NDArray[np.float32 | np.uint8]:
    return paged.numpy().reshape(-1, *paged.shape[2:])
