"""A float32 matmul over prepacked weights, for a decode step's few rows as much as for a prompt.

Weights are stored as panels of WIDTH outputs, (panels, inputs, WIDTH), so a thread reads one
straight run of memory. While six rows at a time pass over one stretch of it, the next stretch is
being prefetched.

Decode is bound by reading the weights. Those of a bfloat16 checkpoint have sixteen zero low bits,
so only their high halves are stored. Nothing is rounded: the result is the same, bit for bit.
"""

import math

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


def pack(weight: NDArray[np.float32]) -> NDArray[np.float32 | np.uint16]:
    """(outputs, inputs) to panels. Outputs are padded with zeros to a whole panel."""
    outputs, inputs = weight.shape
    halves = np.ascontiguousarray(weight).view(np.uint16)
    stored: NDArray[np.float32 | np.uint16]
    # `places` is where each output goes in a panel, so that `load` returns them in order.
    if halves[:, ::2].any():
        stored = weight
        places = np.arange(WIDTH)
    else:
        stored = halves[:, 1::2]
        places = np.r_[0:WIDTH:2, 1:WIDTH:2]

    count = math.ceil(outputs / WIDTH)
    size = count * inputs * WIDTH * stored.itemsize
    raw = np.zeros(size + LINE_BYTES, np.uint8)  # NumPy asks the system for huge pages
    aligned = raw[-raw.ctypes.data % LINE_BYTES :]
    panels = aligned[:size].view(stored.dtype).reshape(count, inputs, WIDTH)
    for panel, first in zip(panels, range(0, outputs, WIDTH), strict=True):
        rows = stored[first : first + WIDTH]
        panel[:, places[: len(rows)]] = rows.T
    return panels


@njit(inline="always")
def _pass_rows(
    out,
    x,
    panels,
    panel,
    row,  # the first
    start,  # the stretch is inputs [start, end)
    end,
    ahead,  # where prefetching starts
    step,  # elements to prefetch per input
    six,  # six rows, or else the last three
):
    rows, inputs = x.shape
    outputs = out.shape[1]
    # Rows past the end repeat the last one, and are not stored.
    row0 = row * inputs
    row1 = min(row + 1, rows - 1) * inputs
    row2 = min(row + 2, rows - 1) * inputs
    row3 = min(row + 3, rows - 1) * inputs
    row4 = min(row + 4, rows - 1) * inputs
    row5 = min(row + 5, rows - 1) * inputs
    sum0 = splat(0.0, WIDTH)
    sum1 = splat(0.0, WIDTH)
    sum2 = splat(0.0, WIDTH)
    sum3 = splat(0.0, WIDTH)
    sum4 = splat(0.0, WIDTH)
    sum5 = splat(0.0, WIDTH)
    for k in range(start, end):
        for line in range(0, WIDTH, line_elements(panels)):
            if line == 0 or line < step:
                prefetch(panels, ahead + (k - start) * step + line)
        weights = load(panels, (panel * inputs + k) * WIDTH, WIDTH)
        sum0 = sum0 + weights * broadcast(x, row0 + k, WIDTH)
        sum1 = sum1 + weights * broadcast(x, row1 + k, WIDTH)
        sum2 = sum2 + weights * broadcast(x, row2 + k, WIDTH)
        if six:
            sum3 = sum3 + weights * broadcast(x, row3 + k, WIDTH)
            sum4 = sum4 + weights * broadcast(x, row4 + k, WIDTH)
            sum5 = sum5 + weights * broadcast(x, row5 + k, WIDTH)
    at = row * outputs + panel * WIDTH
    for total in (sum0, sum1, sum2, sum3, sum4, sum5):
        if at < out.size:
            store(out, at, load(out, at, WIDTH) + total if start else total)
        at += outputs


@njit(cache=True, parallel=True, nogil=True)
def matmul(out, x, panels):
    """out = x @ weight.T, for contiguous arrays. No row's result depends on the other rows."""
    rows, inputs = x.shape
    passes = (rows + 5) // 6
    stretches = (inputs + DEPTH - 1) // DEPTH
    # Each pass prefetches its share of the next stretch.
    step = (WIDTH + passes - 1) // max(passes, 1)
    for index in prange(len(panels)):
        panel = np.int64(index)
        for stretch in range(stretches):
            start = inputs * stretch // stretches
            end = inputs * (stretch + 1) // stretches
            for turn in range(passes):
                row = 6 * turn
                ahead = (panel * inputs + end) * WIDTH + turn * (end - start) * step
                if rows - row > 3:  # two calls, so that each is compiled with its own constant
                    _pass_rows(
                        out=out,
                        x=x,
                        panels=panels,
                        panel=panel,
                        row=row,
                        start=start,
                        end=end,
                        ahead=ahead,
                        step=step,
                        six=True,
                    )
                else:
                    _pass_rows(
                        out=out,
                        x=x,
                        panels=panels,
                        panel=panel,
                        row=row,
                        start=start,
                        end=end,
                        ahead=ahead,
                        step=step,
                        six=False,
                    )
