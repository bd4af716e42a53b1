"""Paged decode: one query per sequence, through the block table, with keys split across programs.

Grid: one flat axis of sequences x splits x (KV heads x row tiles). Surplus splits exit at once.
Tile: the query heads of one KV head, padded to ROWS so that tl.dot applies, against KEYS keys at a time;
      16 x 64 on an H100 at head size 128.
With more than one split, programs write float32 partial results and a second kernel, of one program per
(sequence, query head), merges them MERGE_SPLITS at a time.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import load_vectors, locate, store_output, unpack_rows
from batchline_kernels.gpu.launch import Launch, indices
from batchline_kernels.gpu.online_softmax import attend, visible_keys
from batchline_kernels.gpu.splits import MAX_SPLITS, plan_splits
from batchline_kernels.options import DecodeOptions, Result
from batchline_kernels.validation import check_paged

MERGE_SPLITS = tl.constexpr(8)


@triton.jit
def _cut_keys(kv_len, split_keys, max_splits, scoring, S: tl.constexpr):
    """A sequence's first visible key, its keys per split (whole tiles), and its number of splits."""
    start, end = visible_keys(kv_len - 1, kv_len * 0, kv_len, scoring)
    keys = tl.maximum(end - start, 1)  # an empty sequence keeps one split, which writes its zeros
    pieces = tl.minimum((keys - 1) // split_keys + 1, max_splits)
    size = ((keys - 1) // (pieces * S.KEYS) + 1) * S.KEYS
    return start, size, (keys - 1) // size + 1


@triton.jit(do_not_specialize=["block_table", "table_width", "kv_lens", "split_keys", "max_splits"])
def paged_decode_kernel(
    out,
    lse,
    block_table,
    table_width,
    kv_lens,
    split_keys,
    max_splits,
    q,
    k,
    v,
    scoring,
    S: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (S.GROUP + S.ROWS - 1) // S.ROWS
    program = tl.program_id(0)
    row_tile, kv_head = program % ROW_TILES, program // ROW_TILES % S.KV_HEADS
    piece = program // (ROW_TILES * S.KV_HEADS)
    seq, split = piece // max_splits, piece % max_splits

    kv_len = tl.load(kv_lens + seq)
    first_key, size, splits = _cut_keys(kv_len, split_keys, max_splits, scoring, S)
    if split < splits:
        token, head = unpack_rows(row_tile * S.ROWS, kv_head, S)
        live = token == 0  # the other rows are padding
        queries = load_vectors(locate(q, None, seq, head), live, S)
        context = (k, v, block_table + seq.to(tl.int64) * table_width, kv_head)
        start = first_key + split * size
        end, last = tl.minimum(start + size, kv_len), kv_len - 1
        position = tl.full((S.ROWS,), 0, tl.int32) + last
        values, log_sum = attend(
            queries, seq, head, position, last, last, context, start, end, scoring, split == 0, S
        )
        store_output(out, lse, piece, head, live, values, log_sum, S)


@triton.jit(do_not_specialize=["kv_lens", "split_keys", "max_splits"])
def merge_splits_kernel(
    out,
    lse,
    parts,
    parts_lse,
    kv_lens,
    split_keys,
    max_splits,
    scoring,
    S: tl.constexpr,
    MOST: tl.constexpr,
):
    HEADS: tl.constexpr = S.KV_HEADS * S.GROUP
    seq, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, _, splits = _cut_keys(tl.load(kv_lens + seq), split_keys, max_splits, scoring, S)
    first_row = seq.to(tl.int64) * max_splits * HEADS + head

    every = tl.arange(0, MOST)
    log_sums = tl.load(parts_lse + first_row + every * HEADS, every < splits, float("-inf"))
    largest = tl.max(log_sums, 0)
    shift = tl.where(largest == float("-inf"), 0.0, largest)  # every split was empty
    total = tl.maximum(tl.sum(tl.exp(log_sums - shift), 0), 1.0)

    merged = tl.full((MERGE_SPLITS, S.PADDED_DIM), 0.0, tl.float32)
    for first_split in range(0, splits, MERGE_SPLITS):
        split = first_split + tl.arange(0, MERGE_SPLITS)
        row, live = first_row + split * HEADS, split < splits
        weight = tl.exp(tl.load(parts_lse + row, live, float("-inf")) - shift)
        merged += weight[:, None] * load_vectors(parts + row * S.DIM, live, S)
    only = tl.arange(0, 1)
    values = tl.sum(merged, 0)[None, :] / total
    store_output(out, lse, seq, head + only, only == 0, values, largest + tl.log(total), S)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    """Attention of each sequence's newest token over its cached keys, its own included.

    q is (seqs, heads, dim); the caches are (blocks, block size, KV heads, dim).
    """
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, None, options)
    seqs, width = block_table.shape
    launch = Launch("paged_decode", q, k_cache, v_cache, features, width)
    if not seqs:
        return launch.result()
    per_seq = launch.shape.KV_HEADS * launch.row_tiles()
    plan = plan_splits(seqs, per_seq, width * k_cache.shape[1], launch.target.sms, features)

    # A batch-invariant sequence must take the same path whether or not its neighbours need splitting.
    merges = plan.most > 1 or features.batch_invariant
    parts, parts_lse = launch.out, launch.lse
    if merges:
        parts = q.new_empty((seqs * plan.most, *q.shape[1:]), dtype=torch.float32)
        parts_lse = parts.new_empty(parts.shape[:2])
    kv_lens = indices(kv_lens)
    with torch.cuda.device_of(q):
        paged_decode_kernel[(seqs * plan.most * per_seq,)](
            parts, parts_lse, indices(block_table), width, kv_lens, *plan, **launch.arguments
        )
        if merges:
            constants = (launch.arguments["scoring"], launch.shape, MAX_SPLITS)
            merge_splits_kernel[(seqs * q.shape[1],)](
                launch.out, launch.lse, parts, parts_lse, kv_lens, *plan, *constants
            )
    return launch.result()
