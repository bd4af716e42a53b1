"""Paged decode on the CPU: reads each block in place, once, for all heads.

A task is one piece of one sequence. It takes KEYS keys at a time: scores for every head, a softmax
step, then the weighted values. Vector lanes run along the head dimension, four keys at once.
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
from batchline_kernels.cpu.slots import fill_slots

KEYS = 16
# Fixed, so that a sequence's result does not depend on its batch, block size or thread count.
PIECE_KEYS = 512
SEQ, START, END = range(3)  # the columns of a table of pieces


@njit(cache=True, parallel=True, nogil=True)
def decode_kernel(
    out,  # (seqs, heads, dim)
    q,  # as out
    k,  # (blocks, block size, KV heads, dim)
    v,  # as k
    k_scale,  # flat, and empty if the cache is not quantised
    v_scale,
    block_table,  # (seqs, blocks per sequence)
    kv_lens,  # (seqs,)
    window,
    unit,  # takes a dot product to a score in log2 units
    threads,
):
    _, heads, dim = q.shape
    pieces, shares = _cut_pieces(kv_lens, window, threads)
    parts = np.empty((len(pieces), heads, dim), np.float32)
    largest = np.empty((len(pieces), heads), np.float32)
    sums = np.empty((len(pieces), heads), np.float32)
    for thread in prange(threads):
        for piece in range(shares[thread], shares[thread + 1]):
            seq = pieces[piece, SEQ]
            _attend_piece(
                out=parts[piece],
                largest=largest[piece],
                sums=sums[piece],
                q=q[seq],
                k=k,
                v=v,
                k_scale=k_scale,
                v_scale=v_scale,
                blocks=block_table[seq],
                start=pieces[piece, START],
                end=pieces[piece, END],
                unit=unit,
            )
    _merge(out, pieces, parts, largest, sums, unit)


@njit(cache=True)
def _cut_pieces(kv_lens, window, threads):
    """The table of pieces, and each thread's first piece, for equal shares of the keys."""
    visible = np.minimum(kv_lens, window)
    count = ((visible + PIECE_KEYS - 1) // PIECE_KEYS).sum()
    pieces = np.empty((count, 3), np.int64)
    shares = np.zeros(threads + 1, np.int64)
    all_keys = visible.sum()
    keys_done = 0
    piece = 0
    for seq, length in enumerate(kv_lens):
        for start in range(length - visible[seq], length, PIECE_KEYS):
            end = min(start + PIECE_KEYS, length)
            pieces[piece, SEQ] = seq
            pieces[piece, START] = start
            pieces[piece, END] = end
            piece += 1
            # A piece goes to the thread whose share holds its middle key.
            thread = (keys_done + (end - start) // 2) * threads // all_keys
            shares[thread + 1 :] = piece
            keys_done += end - start
    return pieces, shares


@njit(cache=True)
def _attend_piece(
    out,  # (heads, dim): the sum of weight * value
    largest,  # (heads,): the largest dot product
    sums,  # (heads,): the sum of the weights
    q,  # (heads, dim)
    k,
    v,
    k_scale,
    v_scale,
    blocks,
    start,
    end,
    unit,
):
    heads, dim = q.shape
    _, block_size, kv_heads, _ = k.shape
    scores = np.empty((heads, KEYS), np.float32)
    slots = np.empty(KEYS + 4, np.int64)  # the last four are only prefetched
    out[:] = 0
    largest[:] = -np.inf
    sums[:] = 0
    for first in range(start, end, KEYS):
        fill_slots(slots, blocks, block_size, first, end)
        group = heads // kv_heads
        _score(scores, q, k, slots, kv_heads=kv_heads, group=group, dim=dim)
        _apply_scales(scores, k_scale, slots, kv_heads=kv_heads, group=group)

        # The softmax step, which turns the scores into weights in place.
        for head in range(heads):
            top = largest[head]
            for key in range(KEYS):
                top = max(top, scores[head, key])
            for key in range(end - first, KEYS):
                scores[head, key] = -np.inf
            if top > largest[head]:
                rescale = np.exp2((largest[head] - top) * unit)
                for d in range(0, dim, LANES):
                    at = head * dim + d
                    store(out, at, load(out, at, LANES) * splat(rescale, LANES))
                largest[head] = top
                sums[head] *= rescale
            below_top = load(scores, head * KEYS, KEYS) - splat(top, KEYS)
            weights = exp2(below_top * splat(unit, KEYS))
            store(scores, head * KEYS, weights)
            sums[head] += total(weights)

        _apply_scales(scores, v_scale, slots, kv_heads=kv_heads, group=group)
        _accumulate(out, scores, v, slots, kv_heads=kv_heads, group=group, dim=dim)


@njit(inline="always")
def _score(scores, q, k, slots, kv_heads, group, dim):
    """scores[head, key] = q[head] . k[key]"""
    for key in range(0, KEYS, 4):
        for kv_head in range(kv_heads):
            row0 = slots[key] * kv_heads + kv_head
            row1 = slots[key + 1] * kv_heads + kv_head
            row2 = slots[key + 2] * kv_heads + kv_head
            row3 = slots[key + 3] * kv_heads + kv_head
            _prefetch_rows(k, slots, key + 4, kv_head=kv_head, kv_heads=kv_heads, dim=dim)
            for head in range(kv_head * group, (kv_head + 1) * group):
                sum0 = splat(0.0, LANES)
                sum1 = splat(0.0, LANES)
                sum2 = splat(0.0, LANES)
                sum3 = splat(0.0, LANES)
                for d in range(0, dim, LANES):
                    query = load(q, head * dim + d, LANES)
                    sum0 = sum0 + query * load(k, row0 * dim + d, LANES)
                    sum1 = sum1 + query * load(k, row1 * dim + d, LANES)
                    sum2 = sum2 + query * load(k, row2 * dim + d, LANES)
                    sum3 = sum3 + query * load(k, row3 * dim + d, LANES)
                scores[head, key] = total(sum0)
                scores[head, key + 1] = total(sum1)
                scores[head, key + 2] = total(sum2)
                scores[head, key + 3] = total(sum3)


@njit(inline="always")
def _accumulate(out, weights, v, slots, kv_heads, group, dim):
    """out[head] += the sum over keys of weights[head, key] * v[key]"""
    for key in range(0, KEYS, 4):
        for kv_head in range(kv_heads):
            row0 = slots[key] * kv_heads + kv_head
            row1 = slots[key + 1] * kv_heads + kv_head
            row2 = slots[key + 2] * kv_heads + kv_head
            row3 = slots[key + 3] * kv_heads + kv_head
            _prefetch_rows(v, slots, key + 4, kv_head=kv_head, kv_heads=kv_heads, dim=dim)
            for head in range(kv_head * group, (kv_head + 1) * group):
                first_weight = head * KEYS + key
                weight0 = broadcast(weights, first_weight, LANES)
                weight1 = broadcast(weights, first_weight + 1, LANES)
                weight2 = broadcast(weights, first_weight + 2, LANES)
                weight3 = broadcast(weights, first_weight + 3, LANES)
                for d in range(0, dim, LANES):
                    added = weight0 * load(v, row0 * dim + d, LANES)
                    added = added + weight1 * load(v, row1 * dim + d, LANES)
                    added = added + weight2 * load(v, row2 * dim + d, LANES)
                    added = added + weight3 * load(v, row3 * dim + d, LANES)
                    at = head * dim + d
                    store(out, at, load(out, at, LANES) + added)


@njit(inline="always")
def _prefetch_rows(cache, slots, first_key, kv_head, kv_heads, dim):
    """The next four keys may lie in another block, where the hardware's prefetcher cannot go."""
    for d in range(0, dim, line_elements(cache)):
        for key in range(first_key, first_key + 4):
            row = slots[key] * kv_heads + kv_head
            prefetch(cache, row * dim + d)


@njit(inline="always")
def _apply_scales(scores, scales, slots, kv_heads, group):
    """Dequantises by scaling a key's score or weight, which is cheaper than scaling its vector."""
    if scales.size:
        for kv_head in range(kv_heads):
            for key in range(KEYS):
                for head in range(kv_head * group, (kv_head + 1) * group):
                    scores[head, key] *= scales[slots[key] * kv_heads + kv_head]


@njit(cache=True)
def _merge(out, pieces, parts, largest, sums, unit):
    """Joins each sequence's pieces, [first, past). A sequence without any gives zeros."""
    seqs, heads, dim = out.shape
    first = 0
    for seq in range(seqs):
        past = first
        while past < len(pieces) and pieces[past, SEQ] == seq:
            past += 1
        for head in range(heads):
            top = np.float32(-np.inf)
            for piece in range(first, past):
                top = max(top, largest[piece, head])
            norm = np.float32(0)
            for piece in range(first, past):
                norm += sums[piece, head] * np.exp2((largest[piece, head] - top) * unit)

            out_start = (seq * heads + head) * dim
            for d in range(0, dim, LANES):
                store(out, out_start + d, splat(0.0, LANES))
            for piece in range(first, past):
                weight = splat(np.exp2((largest[piece, head] - top) * unit) / norm, LANES)
                part_start = (piece * heads + head) * dim
                for d in range(0, dim, LANES):
                    merged = load(out, out_start + d, LANES)
                    part = load(parts, part_start + d, LANES)
                    store(out, out_start + d, merged + weight * part)
        first = past
