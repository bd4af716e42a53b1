"""A layer's small float32 operations, each as one pass.

In PyTorch their dispatch costs more than their work.
"""

import math

import numpy as np
from numba import njit

from batchline_kernels.cpu.simd import LANES, exp2, load, maximum, splat, store, where_less


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def rms_norm(out, x, weight, eps):
    rows, width = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for i in range(width):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1 / math.sqrt(squares / width + eps))
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]


@njit(cache=True, nogil=True)
def rotate_in_place(x, heads, cos, sin):
    """Rotates the first `heads` heads of contiguous (tokens, heads, dim).

    `cos` and `sin` are (tokens, 1, dim), and `sin` is negative in its first half.
    """
    half = x.shape[2] // 2
    for token in range(len(x)):
        for head in range(heads):
            for i in range(half):
                low = x[token, head, i]
                high = x[token, head, half + i]
                cosine = cos[token, 0, i]
                minus_sine = sin[token, 0, i]
                x[token, head, i] = low * cosine + high * minus_sine
                x[token, head, half + i] = high * cosine - low * minus_sine


@njit(cache=True, nogil=True)
def silu_and_multiply(out, gate_up):
    """A row of `gate_up` is the gate and then the other factor, each a multiple of LANES wide."""
    rows, width = out.shape
    zero = splat(0.0, LANES)
    one = splat(1.0, LANES)
    for row in range(rows):
        for i in range(0, width, LANES):
            gate = load(gate_up, 2 * row * width + i, LANES)
            up = load(gate_up, (2 * row + 1) * width + i, LANES)
            size = maximum(gate, zero - gate)
            decay = exp2(size * splat(-1 / math.log(2), LANES))  # exp(-|gate|) cannot overflow
            silu = gate * where_less(gate, zero, decay, one) / (one + decay)
            store(out, row * width + i, silu * up)
