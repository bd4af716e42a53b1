"""Paged decode on the CPU: reads each block in place, once, for all heads.

A task is one piece of one sequence. It takes KEYS keys at a time: scores for every head, a softmax step,
then the weighted values. Vector lanes run along the head dimension, four keys at once.
"""

import numpy as np
from numba import njit, prange

from batchline_kernels.cpu.simd import (
    LANES,
    broadcast,
    exp2,
    line_elements,
    load,
    prefetch,
    splat,
    store,
    total,
)

KEYS = 16
# Fixed, so that a sequence's result does not depend on its batch, its block size or the thread count.
PIECE_KEYS = 512


@njit(inline="always")
def _score(scores, q, k, k_scale, slots, kv_heads, group, dim):
    for key in range(0, KEYS, 4):
        for kv_head in range(kv_heads):
            r0, r1 = slots[key] * kv_heads + kv_head, slots[key + 1] * kv_heads + kv_head
            r2, r3 = slots[key + 2] * kv_heads + kv_head, slots[key + 3] * kv_heads + kv_head
            _prefetch_rows(k, slots, key + 4, kv_head, kv_heads, dim)
            for head in range(kv_head * group, (kv_head + 1) * group):
                s0 = s1 = s2 = s3 = splat(0.0, LANES)
                for d in range(0, dim, LANES):
                    query = load(q, head * dim + d, LANES)
                    s0 = s0 + query * load(k, r0 * dim + d, LANES)
                    s1 = s1 + query * load(k, r1 * dim + d, LANES)
                    s2 = s2 + query * load(k, r2 * dim + d, LANES)
                    s3 = s3 + query * load(k, r3 * dim + d, LANES)
                scores[head, key], scores[head, key + 1] = total(s0), total(s1)
                scores[head, key + 2], scores[head, key + 3] = total(s2), total(s3)
    _apply_scales(scores, k_scale, slots, kv_heads, group)


@njit(inline="always")
def _accumulate(out, weights, v, v_scale, slots, kv_heads, group, dim):
    _apply_scales(weights, v_scale, slots, kv_heads, group)
    for key in range(0, KEYS, 4):
        for kv_head in range(kv_heads):
            r0, r1 = slots[key] * kv_heads + kv_head, slots[key + 1] * kv_heads + kv_head
            r2, r3 = slots[key + 2] * kv_heads + kv_head, slots[key + 3] * kv_heads + kv_head
            _prefetch_rows(v, slots, key + 4, kv_head, kv_heads, dim)
            for head in range(kv_head * group, (kv_head + 1) * group):
                at = head * KEYS + key
                w0, w1 = broadcast(weights, at, LANES), broadcast(weights, at + 1, LANES)
                w2, w3 = broadcast(weights, at + 2, LANES), broadcast(weights, at + 3, LANES)
                for d in range(0, dim, LANES):
                    added = w0 * load(v, r0 * dim + d, LANES) + w1 * load(v, r1 * dim + d, LANES)
                    added = (
                        added
                        + w2 * load(v, r2 * dim + d, LANES)
                        + w3 * load(v, r3 * dim + d, LANES)
                    )
                    store(out, head * dim + d, load(out, head * dim + d, LANES) + added)


@njit(inline="always")
def _prefetch_rows(cache, slots, first_key, kv_head, kv_heads, dim):
    """The next four keys may lie in another block, where the hardware's prefetcher cannot follow."""
    for d in range(0, dim, line_elements(cache)):
        for key in range(first_key, first_key + 4):
            prefetch(cache, (slots[key] * kv_heads + kv_head) * dim + d)


@njit(inline="always")
def _apply_scales(scores, scales, slots, kv_heads, group):
    if scales.size:
        for kv_head in range(kv_heads):
            for key in range(KEYS):
                for head in range(kv_head * group, (kv_head + 1) * group):
                    scores[head, key] *= scales[slots[key] * kv_heads + kv_head]


@njit(inline="always")
def fill_slots(slots, blocks, block_size, first, end):
    """The slots of the keys from `first` on. Places from `end` on repeat the last key, which is readable."""
    block, offset = divmod(first, block_size)
    for index in range(len(slots)):
        slots[index] = (
            blocks[block] * block_size + offset if first + index < end else slots[index - 1]
        )
        offset += 1
        if offset == block_size:
            block, offset = block + 1, 0


@njit(cache=True)
def _attend_piece(out, largest, sums, q, k, v, k_scale, v_scale, blocks, start, end, unit):
    (heads, dim), (_, block_size, kv_heads, _) = q.shape, k.shape
    scores, slots = np.empty((heads, KEYS), np.float32), np.empty(KEYS + 4, np.int64)
    out[:], largest[:], sums[:] = 0, -np.inf, 0
    for first in range(start, end, KEYS):
        fill_slots(slots, blocks, block_size, first, end)
        _score(scores, q, k, k_scale, slots, kv_heads, heads // kv_heads, dim)
        for head in range(heads):
            top = largest[head]
            for key in range(KEYS):
                top = max(top, scores[head, key])
            for key in range(end - first, KEYS):
                scores[head, key] = -np.inf
            if top > largest[head]:
                rescale = np.exp2((largest[head] - top) * unit)
                for d in range(0, dim, LANES):
                    store(
                        out,
                        head * dim + d,
                        load(out, head * dim + d, LANES) * splat(rescale, LANES),
                    )
                largest[head], sums[head] = top, sums[head] * rescale
            weights = exp2((load(scores, head * KEYS, KEYS) - splat(top, KEYS)) * splat(unit, KEYS))
            store(scores, head * KEYS, weights)
            sums[head] += total(weights)
        _accumulate(out, scores, v, v_scale, slots, kv_heads, heads // kv_heads, dim)


@njit(cache=True)
def _cut_pieces(kv_lens, window, threads):
    """Rows of (sequence, start, end), and each thread's first row, for equal shares of the keys."""
    visible = np.minimum(kv_lens, window)
    pieces = np.empty(((visible + PIECE_KEYS - 1) // PIECE_KEYS).sum() * 3, np.int64).reshape(-1, 3)
    shares = np.zeros(threads + 1, np.int64)
    row, done, keys = 0, 0, visible.sum()
    for seq, length in enumerate(kv_lens):
        for start in range(length - visible[seq], length, PIECE_KEYS):
            end = min(start + PIECE_KEYS, length)
            pieces[row, 0], pieces[row, 1], pieces[row, 2] = seq, start, end
            row += 1
            shares[(done + (end - start) // 2) * threads // keys + 1 :] = row
            done += end - start
    return pieces, shares


@njit(cache=True)
def _merge(out, pieces, parts, largest, sums, unit):
    seqs, heads, dim = out.shape
    first = 0
    for seq in range(seqs):
        past = first
        while past < len(pieces) and pieces[past, 0] == seq:
            past += 1
        for head in range(heads):
            top, norm = np.float32(-np.inf), np.float32(0)
            for row in range(first, past):
                top = max(top, largest[row, head])
            for row in range(first, past):
                norm += sums[row, head] * np.exp2((largest[row, head] - top) * unit)
            for d in range(0, dim, LANES):
                store(out, (seq * heads + head) * dim + d, splat(0.0, LANES))
            for row in range(first, past):
                weight = splat(np.exp2((largest[row, head] - top) * unit) / norm, LANES)
                for d in range(0, dim, LANES):
                    at = (seq * heads + head) * dim + d
                    store(
                        out,
                        at,
                        load(out, at, LANES)
                        + weight * load(parts, (row * heads + head) * dim + d, LANES),
                    )
        first = past


@njit(cache=True, parallel=True, nogil=True)
def decode(out, q, k, v, k_scale, v_scale, block_table, kv_lens, window, unit, threads):
    """`unit` takes a dot product to a score in log2 units. Scales are flat, and empty if unquantised."""
    pieces, shares = _cut_pieces(kv_lens, window, threads)
    parts = np.empty((len(pieces), q.shape[1], q.shape[2]), np.float32)
    largest, sums = np.empty(parts.shape[:2], np.float32), np.empty(parts.shape[:2], np.float32)
    for thread in prange(threads):
        for row in range(shares[thread], shares[thread + 1]):
            seq, start, end = pieces[row, 0], pieces[row, 1], pieces[row, 2]
            _attend_piece(
                parts[row],
                largest[row],
                sums[row],
                q[seq],
                k,
                v,
                k_scale,
                v_scale,
                block_table[seq],
                start,
                end,
                unit,
            )
    _merge(out, pieces, parts, largest, sums, unit)
