"""Attention for long chunks, over packed or paged keys: scores never leave the CPU's cache.

A task is a tile of BLOCK_M (token, query head) pairs of one KV head. It gathers BLOCK_N keys at a
time, and passes its bands of BAND rows over them. Vector lanes run along the rows, so the softmax
needs no reduction across lanes, and K and V need no transposing.
"""

import math

from batchline_kernels.cpu.attention_plan import BLOCK_M, Heads, fill_slots
from batchline_kernels.cpu.blocks import add_outer, add_to_memory, store_block, zeros
from batchline_kernels.cpu.kernel import Kernel, helper, inlined
from batchline_kernels.cpu.machine import HAS_AVX512, LANES
from batchline_kernels.cpu.merge import LOWEST, finish_row
from batchline_kernels.cpu.pointers import is_given, view
from batchline_kernels.cpu.simd import exp2, load, maximum, splat, store, where_less

BAND = 64 if HAS_AVX512 else 16  # rows in a band
OUTPUTS = 6  # vectors of BAND lanes summed at once, which leaves a quarter of the registers free
SPARE = OUTPUTS - 1  # so a product may run this far past its last output
BLOCK_N = 12 * OUTPUTS  # keys gathered at a time
DOT_RUN = 64  # products per partial sum of a score: one chain of 256 rounds too much

# The scratch holds these, in floats from its start, and then four that grow with the head size.
POSITIONS = 0  # (BLOCK_M,): counted from the first row's, so that float32 is exact
ROW_MAX = POSITIONS + BLOCK_M  # (BLOCK_M,): the largest dot product
ROW_SUM = ROW_MAX + BLOCK_M  # (BLOCK_M,): the sum of the softmax weights
SCORES = ROW_SUM + BLOCK_M  # (BLOCK_N, BAND)
SLOTS = SCORES + BLOCK_N * BAND  # int64, (BLOCK_N,)
FIXED_FLOATS = SLOTS + 2 * BLOCK_N


def scratch_floats(heads: Heads) -> int:
    both = heads.dim + heads.value_dim
    return FIXED_FLOATS + (both + 2 * SPARE) * BLOCK_M + BLOCK_N * both + SPARE


@Kernel
def attend_tile(a, task, tasks, scratch):
    """Compute one tile's output for one KV head, by an online softmax over its keys."""
    tile = a.prefill_tiles[task // a.kv_heads]
    kv_head = task % a.kv_heads
    chunk = a.chunks[tile.chunk]
    rows = min(BLOCK_M, chunk.q_len * a.group - tile.first_row)
    slots = view(scratch + SLOTS, "int64")
    queries = scratch + FIXED_FLOATS  # (bands, dim + SPARE, BAND)
    acc = queries + (a.dim + SPARE) * BLOCK_M  # (bands, value_dim + SPARE, BAND)
    keys = acc + (a.value_dim + SPARE) * BLOCK_M  # (BLOCK_N, dim)
    values = keys + BLOCK_N * a.dim
    both = a.dim + a.value_dim
    for i in range(FIXED_FLOATS + (both + 2 * SPARE) * BLOCK_M + BLOCK_N * both + SPARE):
        scratch[i] = 0
    _load_queries(a, tile, kv_head, rows, scratch, queries)

    cached = chunk.kv_len - chunk.q_len
    first_position = cached + tile.first_row // a.group
    last_position = cached + (tile.first_row + rows - 1) // a.group
    end = min(chunk.kv_len, last_position + 1 + a.lookahead)
    for first in range(max(0, first_position + 1 - a.window), end, BLOCK_N):
        gathered = min(BLOCK_N, end - first)
        fill_slots(slots, gathered, a.table + chunk.blocks, a.block_size, first, first, end)
        _gather(a, keys, a.k, a.dim, a.dim, a.k_scale, slots, gathered, kv_head)
        _gather(a, values, a.v, a.value_dim, a.v_stride, a.v_scale, slots, gathered, kv_head)
        masks_late = first + gathered - 1 > first_position + a.lookahead
        masks_early = first + a.window <= last_position
        for band in range((rows + BAND - 1) // BAND):
            last_token = (tile.first_row + (band + 1) * BAND - 1) // a.group
            count = min(gathered, cached + last_token + 1 + a.lookahead - first)
            if count <= 0:
                continue
            scores = scratch + SCORES
            state = scratch + band * BAND
            _score(scores, keys, _column(queries, band * BAND, a.dim), count, a.dim)
            if masks_late or masks_early:
                _mask(scores, count, state, first - first_position, a.window, a.lookahead)
            rescale = _softmax_step(scores, count, a.scale_log2, state)
            band_acc = _column(acc, band * BAND, a.value_dim)
            _accumulate(band_acc, rescale, values, scores, count, a.value_dim)
    _store_output(a, tile, kv_head, rows, scratch, acc)


@helper
def _load_queries(a, tile, kv_head, rows, scratch, queries):
    """Transpose the queries into bands, and set each row's position and row_max."""
    first_token = tile.first_row // a.group
    for row in range(rows):
        token = (tile.first_row + row) // a.group
        head = kv_head * a.group + (tile.first_row + row) % a.group
        scratch[POSITIONS + row] = token - first_token
        scratch[ROW_MAX + row] = LOWEST
        source = a.q + ((a.chunks[tile.chunk].token + token) * a.q_stride + head * a.dim)
        column = _column(queries, row, a.dim)
        for d in range(a.dim):
            column[d * BAND] = source[d]


@helper
def _store_output(a, tile, kv_head, rows, scratch, acc):
    for row in range(rows):
        token = a.chunks[tile.chunk].token + (tile.first_row + row) // a.group
        head = kv_head * a.group + (tile.first_row + row) % a.group
        factor = finish_row(a, token, head, scratch[ROW_MAX + row], scratch[ROW_SUM + row])
        out = a.out + (token * a.kv_heads * a.group + head) * a.value_dim
        column = _column(acc, row, a.value_dim)
        for d in range(a.value_dim):
            out[d] = column[d * BAND] * factor


@inlined
def _column(bands, row, dim):
    return bands + (row // BAND * (dim + SPARE) * BAND + row % BAND)


@helper
def _gather(a, tile, cache, dim, stride, scales, slots, count, kv_head):
    """Copy one head's vectors at the first `count` slots into `tile`, dequantised."""
    for key in range(count):
        row = slots[key] * a.kv_heads + kv_head
        scale = splat(scales[row] if is_given(scales) else 1, LANES)
        for d in range(0, dim, LANES):
            store(tile + (key * dim + d), load(cache + (row * stride + d), LANES) * scale)


@helper
def _score(scores, keys, queries, count, dim):
    """Compute scores = keys @ queries."""
    for start in range(0, dim, DOT_RUN):
        for key in range(0, count, OUTPUTS):
            sums = zeros(OUTPUTS, BAND)
            for d in range(start, min(start + DOT_RUN, dim)):
                sums = add_outer(sums, keys + (key * dim + d), dim, load(queries + d * BAND, BAND))
            if start:
                add_to_memory(scores + key * BAND, BAND, splat(1, BAND), sums)
            else:
                store_block(scores + key * BAND, BAND, sums)


@helper
def _mask(scores, count, state, first_key, window, lookahead):
    """Set to -inf the scores of keys outside (position - window, position + lookahead]."""
    position = load(state + POSITIONS, BAND)
    hidden = splat(-math.inf, BAND)
    for key in range(count):
        score = load(scores + key * BAND, BAND)
        score = where_less(position, splat(first_key + key - lookahead, BAND), hidden, score)
        score = where_less(position, splat(first_key + key + window, BAND), score, hidden)
        store(scores + key * BAND, score)


@inlined
def _softmax_step(scores, count, scale_log2, state):
    """Take one step of a band's online softmax, and return the factor that rescales its acc."""
    old_max = load(state + ROW_MAX, BAND)
    row_max = old_max
    for key in range(count):
        row_max = maximum(row_max, load(scores + key * BAND, BAND))

    rescale = exp2((old_max - row_max) * splat(scale_log2, BAND))
    added = splat(0, BAND)
    for key in range(count):
        weight = exp2((load(scores + key * BAND, BAND) - row_max) * splat(scale_log2, BAND))
        store(scores + key * BAND, weight)
        added = added + weight
    store(state + ROW_MAX, row_max)
    store(state + ROW_SUM, load(state + ROW_SUM, BAND) * rescale + added)
    return rescale


@inlined
def _accumulate(acc, rescale, values, weights, count, dim):
    """Compute acc = acc * rescale + values.T @ weights."""
    for d in range(0, dim, OUTPUTS):
        sums = zeros(OUTPUTS, BAND)
        for key in range(count):
            sums = add_outer(sums, values + (key * dim + d), 1, load(weights + key * BAND, BAND))
        add_to_memory(acc + d * BAND, BAND, rescale, sums)
