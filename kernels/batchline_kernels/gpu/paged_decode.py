"""Paged decode: one query per sequence, through the block table, with keys split across programs.

Grid: one flat axis of sequences x splits x KV heads x row tiles. Surplus splits exit at once.
Tile: the query heads of one KV head, padded to ROWS so that tl.dot applies, against KEYS keys at a
      time; 16 x 64 on an H100 at head size 128.

With more than one split, programs write float32 partial results. A second kernel, of one program
per (sequence, query head), merges them MERGE_SPLITS at a time.
"""

from typing import Unpack

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.addressing import load_vectors, locate, store_output, unpack_rows
from batchline_kernels.gpu.launch import Launch, as_indices
from batchline_kernels.gpu.online_softmax import attend
from batchline_kernels.gpu.records import Context, Queries
from batchline_kernels.gpu.scores import visible_keys
from batchline_kernels.gpu.splits import MAX_SPLITS, plan_splits
from batchline_kernels.options import DecodeOptions, Result
from batchline_kernels.validation import check_paged

MERGE_SPLITS = tl.constexpr(8)


@triton.jit
def _cut_keys(kv_len, split_keys, max_splits, scoring, S: tl.constexpr):
    """A sequence's first visible key, its keys per split (whole tiles), and its count of splits."""
    start, end = visible_keys(position=kv_len - 1, start=kv_len * 0, end=kv_len, scoring=scoring)
    keys = tl.maximum(end - start, 1)  # an empty sequence keeps one split, which writes its zeros
    wanted_splits = tl.minimum((keys - 1) // split_keys + 1, max_splits)
    tiles_per_split = (keys - 1) // (wanted_splits * S.KEYS) + 1
    keys_per_split = tiles_per_split * S.KEYS
    splits = (keys - 1) // keys_per_split + 1
    return start, keys_per_split, splits


@triton.jit(do_not_specialize=["block_table", "table_width", "kv_lens", "split_keys", "max_splits"])
def paged_decode_kernel(
    out,  # (seqs * max_splits, heads, DIM)
    lse,  # (seqs * max_splits, heads), or None
    block_table,  # (seqs, table_width)
    table_width,
    kv_lens,  # (seqs,)
    split_keys,
    max_splits,
    q,  # Heads: (seqs, heads, DIM)
    k,  # Heads: (blocks, BLOCK_SIZE, KV_HEADS, DIM)
    v,  # as k
    scoring,
    S: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (S.GROUP + S.ROWS - 1) // S.ROWS
    program = tl.program_id(0)
    row_tile = program % ROW_TILES
    kv_head = program // ROW_TILES % S.KV_HEADS
    part = program // (ROW_TILES * S.KV_HEADS)
    seq = part // max_splits
    split = part % max_splits

    kv_len = tl.load(kv_lens + seq)
    first_key, keys_per_split, splits = _cut_keys(kv_len, split_keys, max_splits, scoring, S)
    if split < splits:
        token, head = unpack_rows(row_tile * S.ROWS, kv_head, S)  # [ROWS] each
        live = token == 0  # the other rows are padding
        starts = locate(q, block=None, token=seq, head=head)
        vectors = load_vectors(starts, live, S)  # [ROWS, PADDED_DIM]

        blocks = block_table + seq.to(tl.int64) * table_width
        start = first_key + split * keys_per_split
        end = tl.minimum(start + keys_per_split, kv_len)
        position = kv_len - 1
        queries = Queries(
            vectors=vectors,
            seq=seq,
            head=head,
            position=tl.full((S.ROWS,), 0, tl.int32) + position,
            first_position=position,
            last_position=position,
        )
        attended, log_sum = attend(
            queries,
            context=Context(k, v, origin=blocks, kv_head=kv_head),
            scoring=scoring,
            start=start,
            end=end,
            has_sink=split == 0,
            S=S,
        )
        store_output(
            out,
            lse=lse,
            token=part,
            head=head,
            live=live,
            attended=attended,
            log_sum=log_sum,
            S=S,
        )


@triton.jit(do_not_specialize=["kv_lens", "split_keys", "max_splits"])
def merge_splits_kernel(
    out,  # (seqs, heads, DIM)
    lse,  # (seqs, heads), or None
    parts,  # (seqs * max_splits, heads, DIM)
    parts_lse,  # (seqs * max_splits, heads)
    kv_lens,  # (seqs,)
    split_keys,
    max_splits,
    scoring,
    S: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    HEADS: tl.constexpr = S.KV_HEADS * S.GROUP
    seq = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    kv_len = tl.load(kv_lens + seq)
    _, _, splits = _cut_keys(kv_len, split_keys, max_splits, scoring, S)
    first_row = seq.to(tl.int64) * max_splits * HEADS + head

    # A split's share of the result is the softmax of its LSE among all of them.
    every_split = tl.arange(0, MAX_SPLITS)
    log_sums = tl.load(  # [MAX_SPLITS]
        parts_lse + first_row + every_split * HEADS,
        mask=every_split < splits,
        other=float("-inf"),
    )
    largest = tl.max(log_sums, axis=0)
    shift = tl.where(largest == float("-inf"), 0.0, largest)  # every split was empty
    total = tl.maximum(tl.sum(tl.exp(log_sums - shift), axis=0), 1.0)

    merged = tl.full((MERGE_SPLITS, S.PADDED_DIM), 0.0, tl.float32)
    for first_split in range(0, splits, MERGE_SPLITS):
        split = first_split + tl.arange(0, MERGE_SPLITS)  # [MERGE_SPLITS]
        row = first_row + split * HEADS
        live = split < splits
        log_sum = tl.load(parts_lse + row, mask=live, other=float("-inf"))
        weight = tl.exp(log_sum - shift)
        merged += weight[:, None] * load_vectors(parts + row * S.DIM, live, S)

    only_row = tl.arange(0, 1)
    attended = tl.sum(merged, axis=0)[None, :] / total  # [1, PADDED_DIM]
    store_output(
        out,
        lse=lse,
        token=seq,
        head=head + only_row,
        live=only_row == 0,
        attended=attended,
        log_sum=largest + tl.log(total),
        S=S,
    )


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
    features = check_paged(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
        cu_seqlens_q=None,
        options=options,
    )
    seqs, heads, dim = q.shape
    table_width = block_table.shape[1]
    launch = Launch("paged_decode", q, k_cache, v_cache, features, table_width=table_width)
    if seqs == 0:
        return launch.result()
    programs_per_part = launch.programs_per_token()
    plan = plan_splits(
        seqs=seqs,
        programs_per_seq=programs_per_part,
        capacity=table_width * k_cache.shape[1],
        sms=launch.target.sms,
        features=features,
    )
    num_parts = seqs * plan.most

    # A batch-invariant sequence must take the same path whether or not its neighbours are split.
    merges = plan.most > 1 or features.batch_invariant
    parts = launch.out
    parts_lse = launch.lse
    if merges:
        parts = q.new_empty((num_parts, heads, dim), dtype=torch.float32)
        parts_lse = q.new_empty((num_parts, heads), dtype=torch.float32)

    kv_lens = as_indices(kv_lens)
    with torch.cuda.device_of(q):
        paged_decode_kernel[(num_parts * programs_per_part,)](
            out=parts,
            lse=parts_lse,
            block_table=as_indices(block_table),
            table_width=table_width,
            kv_lens=kv_lens,
            split_keys=plan.keys,
            max_splits=plan.most,
            q=launch.q,
            k=launch.k,
            v=launch.v,
            scoring=launch.scoring,
            S=launch.shape,
            num_warps=launch.warps,
            num_stages=launch.stages,
        )
        if merges:
            merge_splits_kernel[(seqs * heads,)](
                out=launch.out,
                lse=launch.lse,
                parts=parts,
                parts_lse=parts_lse,
                kv_lens=kv_lens,
                split_keys=plan.keys,
                max_splits=plan.most,
                scoring=launch.scoring,
                S=launch.shape,
                MAX_SPLITS=MAX_SPLITS,
            )
    return launch.result()
