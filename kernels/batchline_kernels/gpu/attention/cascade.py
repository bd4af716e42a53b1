"""The two passes of `batchline_kernels.cascade` as a prepared call, and their merge.

Grid: one program for each member.
Tile: all its heads, by the head size.
"""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.cascade import Cascade
from batchline_kernels.gpu.attention.chunked_prefill import prepare_chunked_prefill
from batchline_kernels.gpu.attention.launch import (
    Operands,
    Prepared,
    Shape,
    StridedTensor,
    load_vectors,
    store_vectors,
)
from batchline_kernels.gpu.attention.paged_decode import prepare_paged_decode
from batchline_kernels.options import ChunkOptions, DecodeOptions


@triton.jit(do_not_specialize=["members", "offsets", "num_prefixes"])
def merge_cascade_kernel(
    out,  # (seqs, heads, VALUE_DIM): the tails' results, and then the whole
    lse,  # (seqs, heads): the tails'
    prefix_out,  # (members, heads, VALUE_DIM)
    prefix_lse,  # (members, heads)
    members,
    offsets,  # (num_prefixes + 1,)
    num_prefixes,
    S: tl.constexpr,
):
    HEADS: tl.constexpr = S.KV_HEADS * S.GROUP
    member = tl.program_id(0)
    if member < tl.load(offsets + num_prefixes):  # otherwise this program is surplus
        head = tl.arange(0, S.BLOCK_M)
        live = head < HEADS
        tail_row = tl.load(members + member).to(tl.int64) * HEADS + head  # [BLOCK_M]
        prefix_row = member.to(tl.int64) * HEADS + head

        lead = tl.load(prefix_lse + prefix_row, mask=live, other=0.0)
        lead -= tl.load(lse + tail_row, mask=live, other=0.0)
        lesser = tl.exp(-tl.abs(lead))  # the weight of one side, where the other's is 1
        share = tl.where(lead > 0, 1.0, lesser) / (1 + lesser)  # the prefix's

        tail = load_vectors(out + tail_row * S.VALUE_DIM, live, S.VALUE_DIM).to(tl.float32)
        prefix = load_vectors(prefix_out + prefix_row * S.VALUE_DIM, live, S.VALUE_DIM).to(
            tl.float32
        )
        merged = tail + share[:, None] * (prefix - tail)
        store_vectors(out + tail_row * S.VALUE_DIM, merged, live, S.VALUE_DIM)


def prepare_cascade(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cascade: Cascade,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Prepared:
    """Prepare the two passes and their merge, in place of a prepared `paged_decode`."""
    prefixes = prepare_chunked_prefill(
        q=q.new_empty((len(cascade.members), *q.shape[1:])),
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=cascade.prefix_table,
        kv_lens=cascade.prefix_lens,
        cu_seqlens_q=cascade.offsets,
        options=ChunkOptions(k_scale=k_scale, v_scale=v_scale, return_lse=True, causal=False),
    )
    tails = prepare_paged_decode(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=cascade.tail_table,
        kv_lens=cascade.tail_lens,
        options=DecodeOptions(
            k_scale=k_scale, v_scale=v_scale, return_lse=True, window=window, sinks=sinks
        ),
    )

    def attend(q: StridedTensor, k: StridedTensor, v: StridedTensor, **rest: Any) -> None:
        members = q.data.index_select(0, cascade.members)
        prefixes(prefixes.first.out, members, k.data, v.data, k.scales, v.scales)
        tails.launch(Operands(q=q, k=k, v=v, **rest))

    _, heads, dim = q.shape
    merge = partial(
        merge_cascade_kernel[(len(cascade.members),)],
        prefix_out=prefixes.first.out,
        prefix_lse=prefixes.first.lse,
        members=cascade.members,
        offsets=cascade.offsets,
        num_prefixes=len(cascade.prefix_lens),
        S=Shape(triton.next_power_of_2(heads), dim, v_cache.shape[-1], GROUP=heads),
        enable_fp_fusion=True,
    )
    return Prepared(tails.first, attend, merge)
