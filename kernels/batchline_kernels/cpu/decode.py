"""Attention for decodes, short chunks and trees: reads each block in place, once, for all heads.

A KV split takes three passes: the scores, their softmax, then the weighted values. Vector lanes run
along the head dimension. While it works on one head of a tile of keys or values, it prefetches a
later head. That may lie in the next tile, and so in another block, where the hardware's prefetcher
cannot go.
"""

import math

from batchline_kernels.cpu.attention_plan import (
    DECODE_TOKENS,
    ROW_BLOCK,
    SPLIT_KEYS,
    STATISTICS,
    Heads,
    fill_slots,
)
from batchline_kernels.cpu.blocks import (
    add_outer,
    add_products,
    add_to_memory,
    prefetch_listed,
    prefetch_run,
    store_totals,
    zeros,
)
from batchline_kernels.cpu.kernel import Kernel, helper, inlined
from batchline_kernels.cpu.machine import LANES
from batchline_kernels.cpu.merge import LOWEST
from batchline_kernels.cpu.pointers import is_given, view
from batchline_kernels.cpu.simd import (
    exp2,
    load,
    max_of_lanes,
    maximum,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)

BLOCK_N = 16  # keys in a tile. Tiles start at multiples of it, whatever the window
KEY_BLOCK = LANES // ROW_BLOCK  # so that a block of scores fills one vector
VALUE_LANES = LANES * KEY_BLOCK  # so that values take as many registers as a block of scores
HEADS_AHEAD = 2
SPAN = SPLIT_KEYS + BLOCK_N  # a KV split's keys, and the first tile of the next split

# The scratch holds these, in floats from its start.
SLOTS = 0  # int64, (SPAN,)
K_OFFSETS = 2 * SPAN  # int64, (SPAN,): each key's first element in the cache
V_OFFSETS = 4 * SPAN  # the same for each value
QUERIES = 6 * SPAN  # (KV heads, rows, dim), and then the scores, (KV heads, rows, SPAN)


def scratch_floats(heads: Heads) -> int:
    return QUERIES + DECODE_TOKENS * heads.queries * (heads.dim + SPAN)


@Kernel
def attend_splits(a, task, tasks, scratch):
    """Write the partial result of each KV split in this task's share of the work."""
    all_work = a.splits[a.split_count - 1].work_after
    for index in range(a.split_count):
        split = a.splits[index]
        middle = (split.work_before + split.work_after) // 2
        if middle * tasks // all_work != task:
            continue
        tile = a.decode_tiles[split.tile]
        first = split.start // BLOCK_N * BLOCK_N
        count = (split.end - first + BLOCK_N - 1) // BLOCK_N * BLOCK_N
        slots = view(scratch + SLOTS, "int64")
        k_offsets = view(scratch + K_OFFSETS, "int64")
        v_offsets = view(scratch + V_OFFSETS, "int64")
        queries = scratch + QUERIES
        scores = queries + a.kv_heads * tile.rows * a.dim
        partial = a.partials + split.partial

        _locate(a, split, slots, k_offsets, v_offsets, count)
        next_split = a.splits[min(index + 1, a.split_count - 1)]
        _locate(a, next_split, slots + count, k_offsets + count, v_offsets + count, BLOCK_N)
        for key in range(0, count, 4):  # so that the pages' addresses are looked up side by side
            prefetch(a.k + k_offsets[key])
            prefetch(a.v + v_offsets[key])
        _load_queries(a, tile, queries, partial)
        _score(a, tile.rows, scores, queries, k_offsets, v_offsets, count)
        _mask_and_softmax(a, tile, split, scores, partial, slots, first, count)
        _accumulate(a, tile.rows, partial, scores, k_offsets, v_offsets, count)


@inlined
def _locate(a, split, slots, k_offsets, v_offsets, count):
    """Find the cache slot, and the offsets in elements, of a KV split's first `count` keys."""
    blocks = a.table + a.chunks[a.decode_tiles[split.tile].chunk].blocks
    first = split.start // BLOCK_N * BLOCK_N
    fill_slots(slots, count, blocks, a.block_size, first, split.start, split.end)
    for key in range(count):
        k_offsets[key] = slots[key] * a.kv_heads * a.dim
        v_offsets[key] = slots[key] * a.kv_heads * a.v_stride


@helper
def _load_queries(a, tile, queries, partial):
    """Copy the queries and zero the accumulators. Rows of padding repeat the last token."""
    q = a.q + (a.chunks[tile.chunk].token + tile.first) * a.q_stride
    for kv_head in range(a.kv_heads):
        for row in range(tile.rows):
            token = min(row // a.group, tile.tokens - 1)
            source = q + (token * a.q_stride + (kv_head * a.group + row % a.group) * a.dim)
            at = kv_head * tile.rows + row
            for d in range(0, a.dim, LANES):
                store(queries + (at * a.dim + d), load(source + d, LANES))
            for d in range(0, a.value_dim, LANES):
                store(partial + (at * (a.value_dim + STATISTICS) + d), splat(0, LANES))


@helper
def _score(a, rows, scores, queries, k_offsets, v_offsets, count):
    """Compute scores[row, key] = queries[row] . k[key]."""
    for n in range(0, count, BLOCK_N):
        this_tile = (a.k, a.dim, k_offsets + n)
        next_tile = (a.k, a.dim, k_offsets + (n + BLOCK_N))
        if n + BLOCK_N == count:
            next_tile = (a.v, a.v_stride, v_offsets)
        for kv_head in range(a.kv_heads):
            k = a.k + kv_head * a.dim
            ahead, later = _prefetch_target(a, kv_head, this_tile, next_tile)
            for row in range(kv_head * rows, (kv_head + 1) * rows, ROW_BLOCK):
                q = queries + row * a.dim
                for key in range(0, BLOCK_N, KEY_BLOCK):
                    own = k_offsets + (n + key)
                    acc = zeros(LANES, LANES)
                    for d in range(0, a.dim, LANES):
                        prefetch_listed(ahead + d, later + key, KEY_BLOCK)
                        acc = add_products(acc, q + d, a.dim, k + d, own, KEY_BLOCK)
                    store_totals(scores + (row * SPAN + n + key), SPAN, acc, KEY_BLOCK)


@inlined
def _prefetch_target(a, kv_head, this_tile, next_tile):
    """Return what to prefetch: a head in a cache, and the offsets of a tile's keys from there.

    A tile is its cache, the stride between heads there, and its keys' offsets.
    """
    head = kv_head + min(HEADS_AHEAD, a.kv_heads)
    if head < a.kv_heads:
        cache, stride, offsets = this_tile
        return cache + head * stride, offsets
    cache, stride, offsets = next_tile
    return cache + (head - a.kv_heads) * stride, offsets


@helper
def _mask_and_softmax(a, tile, split, scores, partial, slots, first, count):
    """Mask the scores and take their softmax. A quantised cache's scales are applied here."""
    chunk = a.chunks[tile.chunk]
    cached = chunk.kv_len - chunk.q_len
    for kv_head in range(a.kv_heads):
        for row in range(tile.tokens * a.group):
            at = kv_head * tile.rows + row
            own = scores + at * SPAN
            if is_given(a.k_scale):
                _scale(own, a.k_scale + kv_head, a.kv_heads, slots, count)

            token = tile.first + row // a.group
            earliest = cached + token + 1 - a.window
            if chunk.is_tree:
                parents = a.parents + chunk.token
                depth = _apply_tree_mask(own, count, cached - first, parents, token, a.window)
                earliest = min(cached + depth + 1 - a.window, cached)
            past_latest = cached + token + 1 + a.lookahead
            for key in range(min(max(earliest, split.start) - first, count)):
                own[key] = -math.inf
            for key in range(max(min(past_latest, split.end) - first, 0), count):
                own[key] = -math.inf

            statistics = partial + (at * (a.value_dim + STATISTICS) + a.value_dim)
            _softmax(own, count, a.scale_log2, statistics)
            if is_given(a.v_scale):
                _scale(own, a.v_scale + kv_head, a.kv_heads, slots, count)
        for row in range(tile.tokens * a.group, tile.rows):  # subnormals there would be slow
            for key in range(0, count, BLOCK_N):
                store(scores + ((kv_head * tile.rows + row) * SPAN + key), splat(0, BLOCK_N))


@helper
def _scale(scores, scales, kv_heads, slots, count):
    for key in range(count):
        scores[key] = scores[key] * scales[slots[key] * kv_heads]


@helper
def _apply_tree_mask(scores, count, first_own, parents, token, window):
    """Mask the chunk's earlier tokens, except ancestors in the window. Return the depth."""
    ancestor = token
    generations = 0
    for earlier in range(token, -1, -1):
        is_seen = earlier == ancestor and generations < window
        if earlier == ancestor:
            ancestor = parents[ancestor]
            generations += 1
        if not is_seen and 0 <= first_own + earlier < count:
            scores[first_own + earlier] = -math.inf
    return generations - 1


@helper
def _softmax(scores, count, scale_log2, statistics):
    """Turn a row's scores into weights, not yet divided, and store its row_max and row_sum."""
    lane_max = splat(LOWEST, BLOCK_N)
    for key in range(0, count, BLOCK_N):
        lane_max = maximum(lane_max, load(scores + key, BLOCK_N))
    row_max = max_of_lanes(lane_max)
    lane_sum = splat(0, BLOCK_N)
    for key in range(0, count, BLOCK_N):
        shifted = load(scores + key, BLOCK_N) - splat(row_max, BLOCK_N)
        weights = exp2(shifted * splat(scale_log2, BLOCK_N))
        store(scores + key, weights)
        lane_sum = lane_sum + weights
    statistics[0] = row_max
    statistics[1] = sum_of_lanes(lane_sum)


@helper
def _accumulate(a, rows, partial, weights, k_offsets, v_offsets, count):
    """Add the sum over keys of weights[row, key] * v[key] to each row of the partial result."""
    stride = a.value_dim + STATISTICS
    in_whole_blocks = a.value_dim // VALUE_LANES * VALUE_LANES
    for n in range(0, count, BLOCK_N):
        keys = v_offsets + n
        next_tile = (a.v, a.v_stride, keys + BLOCK_N)
        if n + BLOCK_N == count:
            next_tile = (a.k, a.dim, k_offsets + count)
        for kv_head in range(a.kv_heads):
            v = a.v + kv_head * a.v_stride
            ahead, later = _prefetch_target(a, kv_head, (a.v, a.v_stride, keys), next_tile)
            for row in range(kv_head * rows, (kv_head + 1) * rows, ROW_BLOCK):
                out = partial + row * stride
                own = weights + (row * SPAN + n)
                for d in range(0, in_whole_blocks, VALUE_LANES):
                    _add_tile(out + d, stride, own, v + d, keys, ahead + d, later, VALUE_LANES)
                for d in range(in_whole_blocks, a.value_dim, LANES):
                    _add_tile(out + d, stride, own, v + d, keys, ahead + d, later, LANES)


@inlined
def _add_tile(out, stride, weights, v, offsets, ahead, later, lanes):
    acc = zeros(ROW_BLOCK, lanes)
    for key in range(BLOCK_N):
        prefetch_run(ahead + later[key], lanes)
        acc = add_outer(acc, weights + key, SPAN, load(v + offsets[key], lanes))
    add_to_memory(out, stride, splat(1, lanes), acc)
