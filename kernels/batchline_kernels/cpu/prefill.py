"""Fused causal prefill on the CPU, for packed or paged keys: scores never leave the cache.

A task is TASK_ROWS (token, query head) pairs of one KV head. It gathers KEYS keys at a time, and
passes its bands of ROWS rows over them. Vector lanes run along the rows, so the softmax needs no
reduction across lanes, and K and V need no transposing.
"""

import numpy as np
from numba import njit, prange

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
from batchline_kernels.cpu.slots import fill_slots

ROWS = WIDE  # one band of a task
TASK_ROWS = 128
KEYS = 72  # a multiple of six
SPARE = 5  # `_multiply` takes six outputs at a time, so it may run this far past the last
RUN = 64  # products per partial sum of a score: one chain of 256 rounds too much
LOWEST = -3e38  # below every score, yet finite: a row that has seen nothing avoids inf - inf
SEQ, KV_HEAD, FIRST_ROW = range(3)  # the columns of a table of tasks


@njit(cache=True, parallel=True, nogil=True)
def prefill_kernel(
    out,  # (tokens, heads, dim)
    q,  # as out
    k,  # (blocks, block size, KV heads, dim)
    v,  # as k
    k_scale,  # flat, and empty if the cache is not quantised
    v_scale,
    flat_table,  # sequence i's blocks begin at table_starts[i]
    table_starts,
    kv_lens,  # (seqs,)
    cu_seqlens_q,  # (seqs + 1,)
    window,
    unit,  # takes a dot product to a score in log2 units
    threads,
):
    kv_heads = k.shape[2]
    tasks = _list_tasks(cu_seqlens_q, group=q.shape[1] // kv_heads, kv_heads=kv_heads)
    # Neighbouring tasks cost about the same, so dealing them out in turn balances the threads.
    for thread in prange(threads):
        for task in range(thread, len(tasks), threads):
            seq = tasks[task, SEQ]
            start = cu_seqlens_q[seq]
            end = cu_seqlens_q[seq + 1]
            _attend_task(
                out=out[start:end],
                q=q[start:end],
                k=k,
                v=v,
                k_scale=k_scale,
                v_scale=v_scale,
                blocks=flat_table[table_starts[seq] :],
                kv_len=kv_lens[seq],
                kv_head=tasks[task, KV_HEAD],
                first_row=tasks[task, FIRST_ROW],
                window=window,
                unit=unit,
            )


@njit(cache=True)
def _list_tasks(cu_seqlens_q, group, kv_heads):
    most_per_head = cu_seqlens_q[-1] * group // TASK_ROWS + len(cu_seqlens_q)
    tasks = np.empty((kv_heads * most_per_head, 3), np.int64)
    count = 0
    for seq in range(len(cu_seqlens_q) - 1):
        rows = (cu_seqlens_q[seq + 1] - cu_seqlens_q[seq]) * group
        for kv_head in range(kv_heads):
            for first_row in range(0, rows, TASK_ROWS):
                tasks[count, SEQ] = seq
                tasks[count, KV_HEAD] = kv_head
                tasks[count, FIRST_ROW] = first_row
                count += 1
    return tasks[:count]


@njit(cache=True)
def _attend_task(
    out,  # (q_len, heads, dim): one sequence
    q,  # as out
    k,
    v,
    k_scale,
    v_scale,
    blocks,
    kv_len,
    kv_head,
    first_row,
    window,
    unit,
):
    q_len, heads, dim = q.shape
    _, block_size, kv_heads, _ = k.shape
    group = heads // kv_heads
    band_size = (dim + SPARE) * ROWS
    rows = min(TASK_ROWS, q_len * group - first_row)
    earlier_keys = kv_len - q_len
    bands = (rows + ROWS - 1) // ROWS

    # Flat buffers, with these shapes.
    queries = _aligned(bands * band_size)  # [bands, dim + SPARE, ROWS]
    weighted = _aligned(bands * band_size)  # as queries: the sum of weight * value
    scores = _aligned(KEYS * ROWS)  # [KEYS, ROWS]
    keys = _aligned(KEYS * dim)  # [KEYS, dim]
    values = _aligned(KEYS * dim + SPARE)  # [KEYS, dim]
    slots = np.empty(KEYS, np.int64)
    positions = _aligned(TASK_ROWS)  # [bands, ROWS]: from the first, so that float32 is exact
    state = _aligned(2 * TASK_ROWS)  # [bands, 2, ROWS]: the largest score, the sum of the weights

    first_position = earlier_keys + first_row // group
    last_position = earlier_keys + (first_row + rows - 1) // group
    for row in range(rows):
        token, head = divmod(first_row + row, group)
        band, lane = divmod(row, ROWS)
        positions[row] = earlier_keys + token - first_position
        state[2 * band * ROWS + lane] = LOWEST
        for d in range(dim):
            queries[band * band_size + d * ROWS + lane] = q[token, kv_head * group + head, d]

    end = last_position + 1
    for first_key in range(max(0, first_position + 1 - window), end, KEYS):
        gathered = min(KEYS, end - first_key)
        fill_slots(slots, blocks, block_size, first_key, end)
        _gather(keys, k, k_scale, slots, gathered, kv_head=kv_head, kv_heads=kv_heads, dim=dim)
        _gather(values, v, v_scale, slots, gathered, kv_head=kv_head, kv_heads=kv_heads, dim=dim)
        masked = first_key + gathered - 1 > first_position or first_key + window <= last_position
        for band in range(bands):
            last_token = (first_row + (band + 1) * ROWS - 1) // group
            count = min(gathered, earlier_keys + last_token + 1 - first_key)
            position = load(positions, band * ROWS, ROWS)
            band_state = state[2 * band * ROWS :]
            for d in range(0, dim, RUN):
                _multiply(  # scores = keys @ queries
                    out=scores,
                    count=count,
                    scalars=keys[d:],
                    out_stride=dim,
                    depth_stride=1,
                    vectors=queries[band * band_size + d * ROWS :],
                    depth=min(RUN, dim - d),
                    keep=splat(1.0, ROWS),
                    accumulate=d > 0,
                )
            rescale = _softmax_step(
                scores=scores,
                count=count,
                position=position,
                first_key=first_key - first_position,
                masked=masked,
                window=window,
                unit=unit,
                state=band_state,
            )
            _multiply(  # weighted = weighted * rescale + values.T @ weights
                out=weighted[band * band_size :],
                count=dim,
                scalars=values,
                out_stride=1,
                depth_stride=dim,
                vectors=scores,
                depth=count,
                keep=rescale,
                accumulate=True,
            )

    for row in range(rows):
        token, head = divmod(first_row + row, group)
        band, lane = divmod(row, ROWS)
        total = state[(2 * band + 1) * ROWS + lane]
        inverse = np.float32(1) / total if total != 0 else np.float32(0)
        for d in range(dim):
            element = weighted[band * band_size + d * ROWS + lane]
            out[token, kv_head * group + head, d] = element * inverse


@njit(inline="always")
def _multiply(
    out,
    count,
    scalars,
    out_stride,
    depth_stride,
    vectors,
    depth,
    keep,
    accumulate,
):
    """out[i] = the sum over j of scalars[i, j] * vectors[j], plus keep * out[i] if `accumulate`.

    i is below `count` and j below `depth`; the strides are those of `scalars`. out[i] and
    vectors[j] are vectors of ROWS lanes. `out` and `scalars` need room for SPARE more i.
    """
    for i in range(0, count, 6):
        sum0 = splat(0.0, ROWS)
        sum1 = splat(0.0, ROWS)
        sum2 = splat(0.0, ROWS)
        sum3 = splat(0.0, ROWS)
        sum4 = splat(0.0, ROWS)
        sum5 = splat(0.0, ROWS)
        for j in range(depth):
            vector = load(vectors, j * ROWS, ROWS)
            at = i * out_stride + j * depth_stride
            sum0 = sum0 + vector * broadcast(scalars, at, ROWS)
            sum1 = sum1 + vector * broadcast(scalars, at + out_stride, ROWS)
            sum2 = sum2 + vector * broadcast(scalars, at + 2 * out_stride, ROWS)
            sum3 = sum3 + vector * broadcast(scalars, at + 3 * out_stride, ROWS)
            sum4 = sum4 + vector * broadcast(scalars, at + 4 * out_stride, ROWS)
            sum5 = sum5 + vector * broadcast(scalars, at + 5 * out_stride, ROWS)
        at = i * ROWS
        for total in (sum0, sum1, sum2, sum3, sum4, sum5):
            store(out, at, total + keep * load(out, at, ROWS) if accumulate else total)
            at += ROWS


@njit(inline="always")
def _softmax_step(
    scores,
    count,
    position,
    first_key,
    masked,
    window,
    unit,
    state,
):
    """Turns a band's scores into weights, and returns the factor for its earlier sums.

    A row sees the keys in (position - window, position]. Unless `masked`, every row sees them all.
    """
    largest = load(state, 0, ROWS)
    hidden = splat(-np.inf, ROWS)
    top = largest
    for key in range(count):
        score = load(scores, key * ROWS, ROWS)
        if masked:
            score = where_less(position, splat(first_key + key, ROWS), hidden, score)
            score = where_less(position, splat(first_key + key + window, ROWS), score, hidden)
            store(scores, key * ROWS, score)
        top = maximum(top, score)

    rescale = exp2((largest - top) * splat(unit, ROWS))
    added = splat(0.0, ROWS)
    for key in range(count):
        weight = exp2((load(scores, key * ROWS, ROWS) - top) * splat(unit, ROWS))
        store(scores, key * ROWS, weight)
        added = added + weight
    store(state, 0, top)
    store(state, ROWS, load(state, ROWS, ROWS) * rescale + added)
    return rescale


@njit(inline="always")
def _gather(tile, cache, scales, slots, count, kv_head, kv_heads, dim):
    """Copies one head's vectors at the first `count` slots into `tile`, dequantised."""
    for key in range(count):
        row = slots[key] * kv_heads + kv_head
        scale = splat(scales[row] if scales.size else 1.0, LANES)
        for d in range(0, dim, LANES):
            store(tile, key * dim + d, load(cache, row * dim + d, LANES) * scale)


@njit(inline="always")
def _aligned(size):
    """At least `size` zeros that start on a cache line, which holds 16 of them."""
    raw = np.zeros(size + 16, np.float32)
    skipped = -(raw.ctypes.data // 4) & 15
    return raw[skipped:]
