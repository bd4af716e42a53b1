"""The work in each operator of a step, and the curve that turns work into time."""

import math
from typing import NamedTuple


class Work(NamedTuple):
    bytes: float
    flops: float = 0.0
    items: float = 0.0  # things with a cost each, beyond their bytes and FLOPs
    depth: float = 0.0  # the length of a loop that more SMs cannot shorten


class Roofline(NamedTuple):
    """Seconds. Memory time and compute time overlap: wholly as `sharpness` grows, and not at all at 1."""

    fixed: float = 0.0
    per_byte: float = 0.0
    per_flop: float = 0.0
    per_item: float = 0.0
    per_depth: float = 0.0
    sharpness: float = 1.0

    def time(self, work: Work) -> float:
        memory, compute = work.bytes * self.per_byte, work.flops * self.per_flop
        overlapped: float = (memory**self.sharpness + compute**self.sharpness) ** (
            1 / self.sharpness
        )
        return self.fixed + overlapped + work.items * self.per_item + work.depth * self.per_depth


class Heads(NamedTuple):
    """One GPU's share of the attention heads."""

    query: int
    kv: int
    dim: int
    kv_bytes: int


def gemm(rows: int, outputs: int, inputs: int, weight_bytes: int, row_tile: int) -> Work:
    computed_rows = math.ceil(rows / row_tile) * row_tile
    return Work(
        outputs * inputs * weight_bytes,
        2 * computed_rows * outputs * inputs,
        rows * (inputs + outputs),
        inputs,
    )


def prefill_attention(
    heads: Heads, queries: float, keys: float, pairs: float, longest: float
) -> Work:
    """Totals over a step's prompt chunks; `pairs` counts the (query, key) pairs that the mask leaves."""
    kv_bytes = 2 * keys * heads.kv * heads.dim * heads.kv_bytes
    return Work(
        kv_bytes, 4 * pairs * heads.query * heads.dim, queries * heads.query * heads.dim, longest
    )


def decode_attention(heads: Heads, seqs: int, keys: float) -> Work:
    kv_bytes = 2 * keys * heads.kv * heads.dim * heads.kv_bytes
    # Past about a thousand keys a kernel splits the sequence, and its loop stops growing.
    return Work(
        kv_bytes, 4 * keys * heads.query * heads.dim, seqs * heads.kv, min(keys / seqs, 1024)
    )


def all_reduce(message_bytes: float) -> Work:
    """The root term follows the measured bend between the latency-bound and bandwidth-bound ends."""
    return Work(message_bytes, items=math.sqrt(message_bytes))


def elementwise(
    tokens: int, hidden: int, intermediate: int, rotated: int, element_bytes: int
) -> list[Work]:
    """A layer's two norms with their residual adds, its rotary embedding and its activation."""
    return [
        Work(tokens * width * element_bytes)
        for width in (4 * hidden, 4 * hidden, 2 * rotated, 3 * intermediate)
    ]
