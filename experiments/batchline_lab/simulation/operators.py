"""Counts the work in each operator of a step, and turns work into time with a roofline."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field

from batchline.spec.layers import Matrix

MAX_COST_S = 1000

Coefficient = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Seconds = Annotated[Coefficient, Field(le=MAX_COST_S)]


class Work(NamedTuple):
    bytes: float
    flops: float = 0.0
    items: float = 0.0  # things with a cost each, beyond their bytes and FLOPs
    depth: float = 0.0  # the length of a loop that more SMs cannot shorten


class Roofline(NamedTuple):
    """A curve gives an operator's time in seconds.

    Memory and compute do not overlap at a `sharpness` of 1, and overlap wholly as it grows.
    """

    fixed: Seconds = 0.0
    per_byte: Seconds = 0.0
    per_flop: Seconds = 0.0
    per_item: Seconds = 0.0
    per_depth: Seconds = 0.0
    sharpness: Annotated[Coefficient, Field(ge=1)] = 1.0

    def time(self, work: Work) -> float:
        fixed, per_byte, per_flop, per_item, per_depth, sharpness = self
        size, flops, items, depth = work
        memory = size * per_byte
        compute = flops * per_flop
        if sharpness > 20 and (larger := max(memory, compute)):  # the powers would round to 0
            ratio = min(memory, compute) / larger
            overlapped = larger * (1 + ratio**sharpness) ** (1 / sharpness)
        else:
            overlapped = (memory**sharpness + compute**sharpness) ** (1 / sharpness)
        seconds: float = fixed + overlapped + items * per_item + depth * per_depth
        return seconds


class Heads(NamedTuple):
    """These are the attention heads that one GPU holds."""

    query: int
    kv: int
    dim: int
    kv_bytes: int


def gemm(rows: int, matrix: Matrix, weight_bytes: int, row_tile: int) -> Work:
    computed_rows = math.ceil(rows / row_tile) * row_tile
    return Work(
        bytes=matrix.parameters * weight_bytes,
        flops=2 * computed_rows * matrix.parameters,
        items=rows * (matrix.inputs + matrix.outputs),
        depth=matrix.inputs,
    )


def experts(hidden: int, width: int, rows: int, reached: float, weight_bytes: float) -> Work:
    """Return the work of the `reached` experts. A token is a row for each of its experts."""
    parameters = 3 * hidden * width
    return Work(
        bytes=reached * parameters * weight_bytes,
        flops=2 * rows * parameters,
        items=rows * (2 * hidden + 3 * width),
        depth=hidden + width,
    )


def prefill_attention(
    heads: Heads, queries: float, keys: float, pairs: float, longest: float
) -> Work:
    """Return the work of a step's prompt chunks, whose masks leave `pairs` (query, key) pairs."""
    return Work(
        bytes=2 * keys * heads.kv * heads.dim * heads.kv_bytes,
        flops=4 * pairs * heads.query * heads.dim,
        items=queries * heads.query * heads.dim,
        depth=longest,
    )


def decode_attention(heads: Heads, seqs: int, keys: float) -> Work:
    query_heads, kv_heads, dim, element_bytes = heads
    kv_bytes = 2 * keys * kv_heads * dim * element_bytes
    flops = 4 * keys * query_heads * dim
    # Past about a thousand keys, a kernel splits the sequence.
    depth = keys / seqs if keys < 1024 * seqs else 1024
    return tuple.__new__(Work, (kv_bytes, flops, seqs * kv_heads, depth))  # quicker than Work(...)


def all_reduce(message_bytes: float) -> Work:
    """Return an all-reduce's work. The root follows the bend from latency to bandwidth."""
    return Work(message_bytes, items=math.sqrt(message_bytes))


def elementwise(
    tokens: int, hidden: int, intermediate: int, rotated: int, element_bytes: int
) -> list[Work]:
    """Return the work of a layer's two norms and adds, its rotary embedding and activation."""
    widths = (4 * hidden, 4 * hidden, 2 * rotated, 3 * intermediate)
    return [Work(tokens * width * element_bytes) for width in widths if width]


def experts_reached(tokens: int, experts: int, active: int, spread: float) -> float:
    """Return the expected number of experts that get at least one of the step's tokens.

    A token chooses an expert with a probability whose mean is `active / experts`. Over the experts
    that probability has a beta distribution, of shape 1 / spread**2. So `spread` is about the
    coefficient of variation of the experts' loads, and at 0 all are equally popular.
    """
    share = active / experts
    if spread == 0 or share == 1:
        return experts * (1 - (1 - share) ** tokens)
    chosen = 1 / spread**2
    passed = chosen * (1 - share) / share
    log_missed = _log_rising(passed, tokens) - _log_rising(chosen + passed, tokens)
    return experts * (1 - math.exp(log_missed))


def _log_rising(base: float, factors: int) -> float:
    """Return the logarithm of base * (base + 1) * ..., with that many factors."""
    return math.lgamma(base + factors) - math.lgamma(base)
