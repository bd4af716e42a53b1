"""The KV cache write on the CPU. A cache is (slots, heads, dim), and a negative slot is skipped."""

import numpy as np
from numba import njit


@njit(inline="always")
def _check_slot(slot, cache):
    if slot >= len(cache):
        raise ValueError("slots must be below the number of slots in the cache")


@njit(cache=True, nogil=True)
def scatter_rows(cache, rows, slots):
    for token, slot in enumerate(slots):
        _check_slot(slot, cache)
        for head in range(rows.shape[1] if slot >= 0 else 0):
            for i in range(rows.shape[2]):
                cache[slot, head, i] = rows[token, head, i]


@njit(inline="always")
def _e4m3_code(value):
    """Rounds to the nearest code, and ties to the even one."""
    bits = np.float32(value).view(np.int32)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = np.int32(np.rint(abs(value) * np.float32(2**9)))
    return (subnormal if abs(value) < np.float32(2**-6) else normal) | (bits >> 24 & 0x80)


@njit(cache=True, nogil=True, error_model="numpy")
def scatter_quantised_rows(cache, scales, rows, slots, limit, is_fp8):
    """As `reference.quantise`. The cache holds its codes as bytes."""
    row = np.empty(rows.shape[2], np.float32)
    bits = row.view(np.int32)
    for token, slot in enumerate(slots):
        _check_slot(slot, cache)
        for head in range(rows.shape[1] if slot >= 0 else 0):
            for i in range(len(row)):
                row[i] = rows[token, head, i]
            largest = 0  # as bits, so that the loop vectorises and a NaN wins
            for i in range(len(row)):
                largest = max(largest, bits[i] & 0x7FFFFFFF)
            scale = np.maximum(
                np.int32(largest).view(np.float32) * np.float32(1 / limit), np.float32(1e-30)
            )
            scales[slot, head], codes = scale, cache[slot, head]
            for i in range(len(row)):
                codes[i] = (
                    _e4m3_code(row[i] / scale) if is_fp8 else np.int32(np.rint(row[i] / scale))
                )
