"""Ends a row's softmax: merges its KV splits, adds its sink, and stores its log-sum-exp."""

import math

from numba import float32, float64

from batchline_kernels.cpu.attention_plan import STATISTICS
from batchline_kernels.cpu.kernel import Kernel, helper, inlined, task_range
from batchline_kernels.cpu.machine import LANES
from batchline_kernels.cpu.pointers import is_given
from batchline_kernels.cpu.simd import exp2, load, maximum, splat, store

LOWEST = float32(-3e38)  # below every score, yet finite: a row that saw nothing avoids inf - inf


@Kernel
def merge_splits(a, task, tasks, scratch):
    for index in task_range(a.decode_tile_count, task, tasks):
        tile = a.decode_tiles[index]
        first_token = a.chunks[tile.chunk].token + tile.first
        for token in range(tile.tokens):
            for head in range(a.kv_heads * a.group):
                row = head // a.group * tile.rows + token * a.group + head % a.group
                partials = a.partials + row * (a.value_dim + STATISTICS)
                _merge_row(a, tile, partials, first_token + token, head)


@inlined
def _merge_row(a, tile, partials, token, head):
    """Merge one row's partial results into the output. A row with no KV split gives zeros."""
    row_max = LOWEST
    for split in range(tile.first_split, tile.end_split):
        row_max = maximum(row_max, partials[a.splits[split].partial + a.value_dim])

    out = a.out + (token * a.kv_heads * a.group + head) * a.value_dim
    for d in range(0, a.value_dim, LANES):
        store(out + d, splat(0, LANES))
    row_sum = float32(0)
    for split in range(tile.first_split, tile.end_split):
        partial = partials + a.splits[split].partial
        weight = exp2((partial[a.value_dim] - row_max) * a.scale_log2)
        row_sum += weight * partial[a.value_dim + 1]
        for d in range(0, a.value_dim, LANES):
            store(out + d, load(out + d, LANES) + splat(weight, LANES) * load(partial + d, LANES))

    factor = finish_row(a, token, head, row_max, row_sum)
    for d in range(0, a.value_dim, LANES):
        store(out + d, load(out + d, LANES) * splat(factor, LANES))


@inlined
def finish_row(a, token, head, row_max, row_sum):
    """Store a row's LSE if that is wanted, and return the factor that normalises its acc."""
    factor = float32(1) / row_sum if row_sum != 0 else float32(0)
    if is_given(a.sinks) or is_given(a.lse):
        sink = a.sinks[head] if is_given(a.sinks) else float32(-math.inf)
        lse_of_keys = float64(row_max) * a.scale + math.log(float64(row_sum))
        share_of_keys, lse = _join_sink(lse_of_keys, sink)
        factor *= float32(share_of_keys)
        if is_given(a.lse):
            a.lse[head * a.lse_stride + token] = lse
    return factor


@helper
def _join_sink(lse, sink):
    """Return the keys' share of a softmax that also has a sink, and the LSE of both."""
    if sink == -math.inf:
        return 1.0, lse
    larger = maximum(lse, sink)
    joined = larger + math.log1p(math.exp(-abs(lse - sink)))
    return math.exp(lse - joined), joined
