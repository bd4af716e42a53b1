"""Fused causal prefill on the CPU, for packed or paged keys: scores never leave the cache.

A task is TASK_ROWS (token, query head) pairs of one KV head. It gathers KEYS keys at a time, and passes its
bands of ROWS rows over them. Vector lanes run along the rows, so the softmax needs no reduction across lanes
and K and V need no transposing.
"""

import numpy as np
from numba import njit, prange

from batchline_kernels.cpu.decode import fill_slots
from batchline_kernels.cpu.simd import (
    LANES,
    WIDE,
    broadcast,
    exp2,
    load,
    maximum,
    splat,
    store,
    where_less,
)

ROWS = WIDE  # one band of a task
TASK_ROWS = 128
KEYS = 72  # a multiple of six
RUN = 64  # products per partial sum of a score: one chain of 256 rounds too much
LOWEST = (
    -3e38
)  # below every score, yet finite, so a row that has seen nothing never computes inf - inf


@njit(inline="always")
def _multiply(out, count, scalars, out_stride, depth_stride, vectors, depth, keep, accumulate):
    """out[i] = sum over j of scalars[i, j] * vectors[j], plus keep * out[i] if `accumulate`.

    Six i at a time, so `out` and `scalars` need room for five beyond `count`.
    """
    for i in range(0, count, 6):
        a0 = a1 = a2 = a3 = a4 = a5 = splat(0.0, ROWS)
        for j in range(depth):
            vector, at = load(vectors, j * ROWS, ROWS), i * out_stride + j * depth_stride
            a0 = a0 + vector * broadcast(scalars, at, ROWS)
            a1 = a1 + vector * broadcast(scalars, at + out_stride, ROWS)
            a2 = a2 + vector * broadcast(scalars, at + 2 * out_stride, ROWS)
            a3 = a3 + vector * broadcast(scalars, at + 3 * out_stride, ROWS)
            a4 = a4 + vector * broadcast(scalars, at + 4 * out_stride, ROWS)
            a5 = a5 + vector * broadcast(scalars, at + 5 * out_stride, ROWS)
        at = i * ROWS
        for total in (a0, a1, a2, a3, a4, a5):
            store(out, at, total + keep * load(out, at, ROWS) if accumulate else total)
            at += ROWS


@njit(inline="always")
def _gather(tile, cache, scales, slots, count, kv_head, kv_heads, dim):
    for key in range(count):
        row = slots[key] * kv_heads + kv_head
        scale = splat(scales[row] if scales.size else 1.0, LANES)
        for d in range(0, dim, LANES):
            store(tile, key * dim + d, load(cache, row * dim + d, LANES) * scale)


@njit(inline="always")
def _aligned(size):
    raw = np.zeros(size + 16, np.float32)
    return raw[-(raw.ctypes.data // 4) & 15 :]


@njit(inline="always")
def _softmax_step(scores, count, position, first_key, edge, window, unit, state):
    """Turns scores into weights, and returns the factor for earlier sums. `state` is the maxima, then the sums.

    A row sees the keys in (position - window, position]. Unless `edge` is set, every row sees them all.
    """
    largest, hidden = load(state, 0, ROWS), splat(-np.inf, ROWS)
    top = largest
    for key in range(count):
        score = load(scores, key * ROWS, ROWS)
        if edge:
            score = where_less(position, splat(first_key + key, ROWS), hidden, score)
            score = where_less(position, splat(first_key + key + window, ROWS), score, hidden)
            store(scores, key * ROWS, score)
        top = maximum(top, score)
    rescale, added = exp2((largest - top) * splat(unit, ROWS)), splat(0.0, ROWS)
    for key in range(count):
        weight = exp2((load(scores, key * ROWS, ROWS) - top) * splat(unit, ROWS))
        store(scores, key * ROWS, weight)
        added = added + weight
    store(state, 0, top)
    store(state, ROWS, load(state, ROWS, ROWS) * rescale + added)
    return rescale


@njit(cache=True)
def _attend_tile(out, q, k, v, k_scale, v_scale, blocks, kv_len, kv_head, first_row, window, unit):
    (q_len, heads, dim), (_, block_size, kv_heads, _) = q.shape, k.shape
    group, band_size = heads // kv_heads, (dim + 5) * ROWS
    rows, before = min(TASK_ROWS, q_len * group - first_row), kv_len - q_len
    bands = (rows + ROWS - 1) // ROWS
    queries, weighted, scores = (
        _aligned(bands * band_size),
        _aligned(bands * band_size),
        _aligned(KEYS * ROWS),
    )
    keys, values, slots = _aligned(KEYS * dim), _aligned(KEYS * dim + 5), np.empty(KEYS, np.int64)
    lanes, state = _aligned(TASK_ROWS), _aligned(2 * TASK_ROWS)
    first, last = before + first_row // group, before + (first_row + rows - 1) // group
    for row in range(rows):
        (token, head), (band, lane) = divmod(first_row + row, group), divmod(row, ROWS)
        lanes[row] = before + token - first  # relative, so that float32 holds it exactly
        state[2 * band * ROWS + lane] = LOWEST
        for d in range(dim):
            queries[band * band_size + d * ROWS + lane] = q[token, kv_head * group + head, d]

    for first_key in range(max(0, first + 1 - window), last + 1, KEYS):
        gathered = min(KEYS, last + 1 - first_key)
        fill_slots(slots, blocks, block_size, first_key, last + 1)
        _gather(keys, k, k_scale, slots, gathered, kv_head, kv_heads, dim)
        _gather(values, v, v_scale, slots, gathered, kv_head, kv_heads, dim)
        edge = first_key + gathered - 1 > first or first_key + window <= last
        for band in range(bands):
            count = min(
                gathered, before + (first_row + (band + 1) * ROWS - 1) // group + 1 - first_key
            )
            position, own_state = load(lanes, band * ROWS, ROWS), state[2 * band * ROWS :]
            for d in range(0, dim, RUN):
                run = queries[band * band_size + d * ROWS :]
                _multiply(
                    scores, count, keys[d:], dim, 1, run, min(RUN, dim - d), splat(1.0, ROWS), d > 0
                )
            rescale = _softmax_step(
                scores, count, position, first_key - first, edge, window, unit, own_state
            )
            _multiply(
                weighted[band * band_size :], dim, values, 1, dim, scores, count, rescale, True
            )

    for row in range(rows):
        (token, head), (band, lane) = divmod(first_row + row, group), divmod(row, ROWS)
        total = state[(2 * band + 1) * ROWS + lane]
        inverse = np.float32(1) / total if total != 0 else np.float32(0)
        for d in range(dim):
            out[token, kv_head * group + head, d] = (
                weighted[band * band_size + d * ROWS + lane] * inverse
            )


@njit(cache=True)
def _list_tiles(cu_seqlens_q, group, kv_heads):
    tiles = np.empty(
        (kv_heads * (cu_seqlens_q[-1] * group // TASK_ROWS + len(cu_seqlens_q)), 3), np.int64
    )
    count = 0
    for seq in range(len(cu_seqlens_q) - 1):
        for kv_head in range(kv_heads):
            for first_row in range(
                0, (cu_seqlens_q[seq + 1] - cu_seqlens_q[seq]) * group, TASK_ROWS
            ):
                tiles[count, 0], tiles[count, 1], tiles[count, 2] = seq, kv_head, first_row
                count += 1
    return tiles[:count]


@njit(cache=True, parallel=True, nogil=True)
def prefill(
    out,
    q,
    k,
    v,
    k_scale,
    v_scale,
    block_table,
    table_starts,
    kv_lens,
    cu_seqlens_q,
    window,
    unit,
    threads,
):
    """`block_table` is flat: sequence i's blocks begin at table_starts[i]."""
    tiles = _list_tiles(cu_seqlens_q, q.shape[1] // k.shape[2], k.shape[2])
    # Neighbouring tiles cost about the same, so dealing them out in turn balances the threads.
    for thread in prange(threads):
        for index in range(thread, len(tiles), threads):
            seq, kv_head, first_row = tiles[index, 0], tiles[index, 1], tiles[index, 2]
            start, end = cu_seqlens_q[seq], cu_seqlens_q[seq + 1]
            blocks = block_table[table_starts[seq] :]
            _attend_tile(
                out[start:end],
                q[start:end],
                k,
                v,
                k_scale,
                v_scale,
                blocks,
                kv_lens[seq],
                kv_head,
                first_row,
                window,
                unit,
            )
