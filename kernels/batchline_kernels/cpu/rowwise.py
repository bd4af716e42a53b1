"""A layer's small float32 operations, each as one pass. In PyTorch their dispatch costs more than their work."""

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
    """Rotates the first `heads` heads of contiguous (tokens, heads, dim). `sin` is negative in its first half."""
    half = x.shape[2] // 2
    for token in range(len(x)):
        for head in range(heads):
            for i in range(half):
                low, high, c, s = (
                    x[token, head, i],
                    x[token, head, half + i],
                    cos[token, 0, i],
                    sin[token, 0, i],
                )
                x[token, head, i], x[token, head, half + i] = low * c + high * s, high * c - low * s


@njit(cache=True, nogil=True)
def silu_and_multiply(out, gate_up):
    """Each row of `gate_up` is the gate and then the other factor; their width is a multiple of LANES."""
    rows, width = out.shape
    zero, one = splat(0.0, LANES), splat(1.0, LANES)
    for row in range(rows):
        for i in range(0, width, LANES):
            gate, up = (
                load(gate_up, 2 * row * width + i, LANES),
                load(gate_up, (2 * row + 1) * width + i, LANES),
            )
            decay = exp2(maximum(gate, zero - gate) * splat(-1 / math.log(2), LANES))
            store(
                out, row * width + i, gate * where_less(gate, zero, decay, one) / (one + decay) * up
            )
