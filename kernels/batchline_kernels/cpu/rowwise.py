"""A layer's small operations, each one pass over rows: norm, rotation, gate and cache write."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32, int32
from torch import Tensor

from batchline_kernels.cpu.kernel import (
    Call,
    Kernel,
    Operand,
    Variable,
    helper,
    inlined,
    task_range,
)
from batchline_kernels.cpu.machine import LANES
from batchline_kernels.cpu.pointers import is_given
from batchline_kernels.cpu.simd import exp2, load, maximum, splat, store, sum_of_lanes, where_less
from batchline_kernels.validation import QUANTISED_LIMIT

SUM_LANES = 32  # enough sums in flight to hide an addition's latency


class Norm(NamedTuple):
    """Adds `update` to `residual` in place, unless it is absent, and norms the sum into `out`."""

    out: Operand  # (rows, width)
    out_stride: int
    residual: Operand  # (rows, width)
    residual_stride: int
    update: Operand | None
    update_stride: int
    weight: Tensor
    rows: int | Variable
    width: int
    eps: float
    update_weight: Tensor | None = None  # of a norm that the update goes through first, in place
    scalar: float = 1.0  # of the sum

    def call(self) -> Call:
        return _add_and_norm(max_tasks=self.rows, **self._asdict())


class Rotate(NamedTuple):
    """Rotates each row's first `heads` heads in place, after their norm if there is one."""

    x: Operand
    stride: int
    head_stride: int
    cos: Operand  # (rows, dim)
    sin: Operand  # the same, with its first half negated
    norm_weight: Tensor | None  # (heads, dim)
    rows: int | Variable
    heads: int
    dim: int
    eps: float
    unrotated_heads: int = 0  # which follow, and are only normed. `norm_weight` has theirs too

    def call(self) -> Call:
        return _rotate(max_tasks=self.rows, **self._asdict())


class Gate(NamedTuple):
    """Computes out = activation(gate) * up."""

    out: Operand  # (rows, width)
    gate_up: Operand  # each row has the gate, and then the other factor
    stride: int
    rows: int | Variable
    width: int
    is_gelu: bool = False  # in its tanh form, in place of SiLU
    repeats: int = 1  # there are this many times `rows`, as each token has several experts

    def call(self) -> Call:
        return _gate(max_tasks=self.rows, **self._asdict())


class WriteCache(NamedTuple):
    """Stores each token's key, value or latent at its slot, quantised if the cache has scales."""

    rows: Operand  # (tokens, heads, dim), contiguous within a token
    stride: int
    slots: Operand
    tokens: int | Variable
    cache: Tensor  # the kernels see it as (slots, heads, dim)
    scales: Tensor | None

    def call(self) -> Call:
        write = _copy_rows if self.scales is None else _quantise_rows
        return write(
            max_tasks=self.tokens,
            heads=self.cache.shape[2],
            dim=self.cache.shape[3],
            inverse_limit=1 / QUANTISED_LIMIT.get(self.cache.dtype, 1.0),
            **self._asdict(),
        )


@Kernel
def _add_and_norm(a, task, tasks, scratch):
    for row in task_range(a.rows, task, tasks):
        residual = a.residual + row * a.residual_stride
        if is_given(a.update):
            update = a.update + row * a.update_stride
            if is_given(a.update_weight):
                _norm(update, update, a.update_weight, a.width, a.eps)
            for i in range(a.width):
                residual[i] = residual[i] * a.scalar + update[i] * a.scalar
        _norm(a.out + row * a.out_stride, residual, a.weight, a.width, a.eps)


@helper
def _norm(out, x, weight, width, eps):
    in_vectors = width // SUM_LANES * SUM_LANES
    sums = splat(0, SUM_LANES)
    for i in range(0, in_vectors, SUM_LANES):
        sums = sums + load(x + i, SUM_LANES) * load(x + i, SUM_LANES)
    squares = sum_of_lanes(sums)
    for i in range(in_vectors, width):
        squares += x[i] * x[i]
    scale = float32(1 / math.sqrt(squares / width + eps))
    for i in range(0, in_vectors, SUM_LANES):
        scaled = load(x + i, SUM_LANES) * splat(scale, SUM_LANES)
        store(out + i, scaled * load(weight + i, SUM_LANES))
    for i in range(in_vectors, width):
        out[i] = x[i] * scale * weight[i]


@Kernel
def _rotate(a, task, tasks, scratch):
    half = a.dim // 2
    for row in task_range(a.rows, task, tasks):
        cos = a.cos + row * a.dim
        minus_sin = a.sin + row * a.dim
        for head in range(a.heads):
            x = a.x + (row * a.stride + head * a.head_stride)
            if is_given(a.norm_weight):
                _norm(x, x, a.norm_weight + head * a.dim, a.dim, a.eps)
            for i in range(half):
                low = x[i]
                high = x[half + i]
                x[i] = low * cos[i] + high * minus_sin[i]
                x[half + i] = high * cos[i] - low * minus_sin[i]
        for head in range(a.heads, a.heads + a.unrotated_heads):
            x = a.x + (row * a.stride + head * a.head_stride)
            _norm(x, x, a.norm_weight + head * a.dim, a.dim, a.eps)


@Kernel
def _gate(a, task, tasks, scratch):
    in_vectors = a.width // LANES * LANES
    for row in task_range(a.rows * a.repeats, task, tasks):
        out = a.out + row * a.width
        gate = a.gate_up + row * a.stride
        for i in range(0, in_vectors, LANES):
            _gate_lanes(out + i, gate + i, gate + (a.width + i), a.is_gelu, LANES)
        for i in range(in_vectors, a.width):
            _gate_lanes(out + i, gate + i, gate + (a.width + i), a.is_gelu, 1)


@inlined
def _gate_lanes(out, gates, ups, is_gelu, lanes):
    """Compute gate * sigmoid(logit) * up, which covers GELU as 1 + tanh(x) = 2 sigmoid(2x)."""
    zero = splat(0, lanes)
    one = splat(1, lanes)
    gate = load(gates, lanes)
    logit = gate
    if is_gelu:
        cubic = gate + splat(0.044715, lanes) * gate * gate * gate
        logit = splat(2 * math.sqrt(2 / math.pi), lanes) * cubic
    size = maximum(logit, zero - logit)
    decay = exp2(size * splat(-1 / math.log(2), lanes))  # exp(-|logit|) cannot overflow
    activated = gate * where_less(gate, zero, decay, one) / (one + decay)
    store(out, activated * load(ups, lanes))


@Kernel
def _copy_rows(a, task, tasks, scratch):
    width = a.heads * a.dim
    for token in task_range(a.tokens, task, tasks):
        slot = a.slots[token]
        if slot >= 0:  # a negative slot is skipped
            target = a.cache + slot * width
            source = a.rows + token * a.stride
            for i in range(width):
                target[i] = source[i]


@Kernel
def _quantise_rows(a, task, tasks, scratch):
    for token in task_range(a.tokens, task, tasks):
        slot = a.slots[token]
        for head in range(a.heads if slot >= 0 else 0):
            row = slot * a.heads + head
            source = a.rows + (token * a.stride + head * a.dim)
            a.scales[row] = _quantise_row(a.cache + row * a.dim, source, a.dim, a.inverse_limit)


@helper
def _quantise_row(codes, row, dim, inverse_limit):
    """Quantise a row as `reference.quantise` does, and return its scale."""
    max_bits = int32(0)  # as bits, so that the loop vectorises and a NaN wins
    for i in range(dim):
        max_bits = max(max_bits, int32(np.float32(row[i]).view(np.int32) & 0x7FFFFFFF))
    scale = maximum(np.int32(max_bits).view(np.float32) * inverse_limit, float32(1e-30))
    for i in range(dim):
        codes[i] = row[i] / scale
    return scale
