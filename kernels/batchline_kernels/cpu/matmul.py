"""A float32 matmul over prepacked weights, for the few rows of a decode step as much as for a prompt.

Weights are stored as panels of WIDTH outputs, (panels, inputs, WIDTH), so a thread reads one straight run
of memory. While six rows at a time pass over one stretch of it, the next stretch is being prefetched.

Decode is bound by reading the weights. Those of a bfloat16 checkpoint have sixteen zero low bits, so only
their high halves are stored. Nothing is rounded: the arithmetic and its result are the same, bit for bit.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from batchline_kernels.cpu.simd import (
    LINE_BYTES,
    WIDE,
    broadcast,
    line_elements,
    load,
    prefetch,
    splat,
    store,
)

WIDTH = WIDE
DEPTH = 768  # inputs per stretch: two stretches stay in the L2 cache


def pack(weight: NDArray[Any]) -> NDArray[Any]:
    """(outputs, inputs) to panels. Outputs are padded with zeros to a whole panel."""
    outputs, inputs = weight.shape
    count = -(-outputs // WIDTH)
    halves = np.ascontiguousarray(weight).view(np.uint16)
    if not halves[:, ::2].any():
        weight = halves[:, 1::2]
    size = count * inputs * WIDTH * weight.itemsize
    raw = np.zeros(size + LINE_BYTES, np.uint8)  # NumPy asks the system for huge pages
    panels = (
        raw[-raw.ctypes.data % LINE_BYTES :][:size].view(weight.dtype).reshape(count, inputs, WIDTH)
    )
    # Where each output goes in a panel, so that `load` returns them in order.
    places = np.arange(WIDTH) if weight.itemsize == 4 else np.r_[0:WIDTH:2, 1:WIDTH:2]
    for panel, first in zip(panels, range(0, outputs, WIDTH), strict=True):
        rows = weight[first : first + WIDTH]
        panel[:, places[: len(rows)]] = rows.T
    return panels


@njit(inline="always")
def _pass_rows(out, x, panels, panel, row, start, end, ahead, step, six):
    """Six rows, or the last three."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    # Rows past the end repeat the last one, and are not stored.
    r0, r1, r2 = row * inputs, min(row + 1, rows - 1) * inputs, min(row + 2, rows - 1) * inputs
    r3, r4, r5 = (
        min(row + 3, rows - 1) * inputs,
        min(row + 4, rows - 1) * inputs,
        min(row + 5, rows - 1) * inputs,
    )
    a0 = a1 = a2 = a3 = a4 = a5 = splat(0.0, WIDTH)
    for k in range(start, end):
        for line in range(0, WIDTH, line_elements(panels)):
            if line == 0 or line < step:
                prefetch(panels, ahead + (k - start) * step + line)
        weights = load(panels, (panel * inputs + k) * WIDTH, WIDTH)
        a0, a1 = (
            a0 + weights * broadcast(x, r0 + k, WIDTH),
            a1 + weights * broadcast(x, r1 + k, WIDTH),
        )
        a2 = a2 + weights * broadcast(x, r2 + k, WIDTH)
        if six:
            a3 = a3 + weights * broadcast(x, r3 + k, WIDTH)
            a4, a5 = (
                a4 + weights * broadcast(x, r4 + k, WIDTH),
                a5 + weights * broadcast(x, r5 + k, WIDTH),
            )
    at = row * outputs + panel * WIDTH
    for total in (a0, a1, a2, a3, a4, a5):
        if at < out.size:
            store(out, at, load(out, at, WIDTH) + total if start else total)
        at += outputs


@njit(cache=True, parallel=True, nogil=True)
def matmul(out, x, panels):
    """out = x @ weight.T, for contiguous arrays. A row's result does not depend on the other rows."""
    rows, inputs = x.shape
    passes, stretches = (rows + 5) // 6, (inputs + DEPTH - 1) // DEPTH
    step = (WIDTH + passes - 1) // max(
        passes, 1
    )  # each pass prefetches its share of the next stretch
    for index in prange(len(panels)):
        panel = np.int64(index)
        for stretch in range(stretches):
            start, end = inputs * stretch // stretches, inputs * (stretch + 1) // stretches
            for turn in range(passes):
                ahead = (panel * inputs + end) * WIDTH + turn * (end - start) * step
                if rows - 6 * turn > 3:  # two calls, so that each is compiled with its own constant
                    _pass_rows(out, x, panels, panel, 6 * turn, start, end, ahead, step, True)
                else:
                    _pass_rows(out, x, panels, panel, 6 * turn, start, end, ahead, step, False)
