"""Paged decode: one query per sequence, through the block table, with keys split across programs.

Grid: one flat axis of KV splits x KV heads. A KV split is all of a sequence's keys or a part of
      them: the device cuts them by their true lengths, so that every SM has as much to read.
Tile: the query heads of one KV head, padded to BLOCK_M so that tl.dot applies, against BLOCK_N keys
      at a time; 16 x 64 on an H100 at head size 128.
"""

from dataclasses import replace
from typing import Unpack

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import (
    Launch,
    Prepared,
    as_indices,
    find_decode_tile,
    unpack_rows,
)
from batchline_kernels.gpu.attention.online_softmax import (
    Queries,
    SequenceKV,
    attend,
    load_heads,
    visible_keys,
)
from batchline_kernels.gpu.attention.selection import find_selection, select_blocks
from batchline_kernels.gpu.attention.split_kv import (
    find_split,
    plan_splits,
    split_keys,
    store_split,
)
from batchline_kernels.options import DecodeOptions, Result
from batchline_kernels.validation import check_paged


@triton.jit(do_not_specialize=["block_table", "table_width", "kv_lens"])
def paged_decode_kernel(
    out,  # (seqs, heads, VALUE_DIM)
    lse,  # (seqs, heads), or None
    block_table,  # (seqs, table_width)
    table_width,
    kv_lens,  # (seqs,)
    q,  # (seqs, heads, HEAD_DIM)
    k,  # (blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    v,  # as k, with VALUE_DIM
    scoring,
    plan,  # None if no sequence can be split
    selection,  # None without `selected_blocks`
    S: tl.constexpr,
):
    kv_head = tl.program_id(0) % S.KV_HEADS
    split = find_split(tl.program_id(0) // S.KV_HEADS, plan)
    if split.split_idx < split.num_splits:  # otherwise this program is surplus
        tile = find_decode_tile(split.tile, S)
        kv_len = tl.load(kv_lens + tile.seq)

        # The rows are the query heads that share this KV head, so K and V are read once for all.
        row = tile.first_row + tl.arange(0, S.BLOCK_M)  # [BLOCK_M]
        live = row < S.GROUP
        token, head = unpack_rows(row, kv_head, S)  # the token is 0 in every live row
        position = kv_len - 1  # the query's own key is the newest
        queries = Queries(
            q=load_heads(q, tile.seq + token, head, live, S),
            seq=tile.seq,
            token=tile.seq + token,
            head=head,
            live=live,
            position=position + token,
            first_position=position,
            last_position=position,
            tree=(),
        )

        # The query sees all the keys, or those of its window. This program takes its part of them.
        start, end = visible_keys(position, kv_len * 0, kv_len, scoring)
        table_row = block_table + tile.seq.to(tl.int64) * table_width
        selected = None
        if selection is not None:  # a sparse decode runs over its selected blocks alone
            table_row, selected = find_selection(
                selection, tile.seq, kv_head, kv_len, table_width, S
            )
            end = tl.load(selection.lengths + tile.seq)
        start, end = split_keys(start, end, split, plan, S)
        kv = SequenceKV(k, v, kv_head, table_row=table_row, k_start=None, selected=selected)

        # softmax(q K^T) V over that part. A sink counts once, so only the first split has it.
        result = attend(queries, kv, scoring, start, end, has_sink=split.split_idx == 0, S=S)
        store_split(out, lse, queries, kv_head, result, split, plan, S)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    **options: Unpack[DecodeOptions],
) -> Result:
    """Return the attention of each sequence's newest token over its cached keys, its own included.

    q is (seqs, heads, dim); the caches are (blocks, block size, KV heads, dim).
    """
    arguments = (q, k_cache, v_cache, block_table, kv_lens)
    return prepare_paged_decode(*arguments, options, may_be_unpaged=True).run_once()


def prepare_paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    options: DecodeOptions,
    *,
    may_be_unpaged: bool = False,
) -> Prepared:
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, None, options)
    block_table = as_indices(block_table)
    kv_lens = as_indices(kv_lens)
    table_width = block_table.shape[1]
    one_block = may_be_unpaged and table_width == 1
    selection = None
    if (selected := features.selected_blocks) is not None:
        selection = select_blocks(selected, block_table, kv_lens, k_cache.shape[1], features.window)
        table_width, one_block = selected.shape[2], False
        features = replace(features, window=None, host_kv_lens=None)
    launch = Launch("paged_decode", q, k_cache, v_cache, features, one_block)
    if not len(q):
        return Prepared(launch.operands)
    lengths = selection.lengths if selection else kv_lens
    grid = plan_splits(launch, lengths, cu_seqlens_q=None, table_width=table_width)
    attend = launch.bind(
        paged_decode_kernel,
        grid.programs,
        block_table=block_table,
        table_width=table_width,
        kv_lens=kv_lens,
        plan=grid.plan,
        selection=selection,
    )
    return Prepared(launch.operands, attend, grid.merge)
