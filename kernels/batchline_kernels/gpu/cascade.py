"""The two passes of `../cascade.py` as a prepared call, and the kernel that merges them.

Grid: one program for each member.
Tile: all its heads, by the head size.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.cascade import Cascade
from batchline_kernels.gpu.addressing import load_vectors, store_vectors
from batchline_kernels.gpu.casts import narrow
from batchline_kernels.gpu.launch import Operands, padded_dim
from batchline_kernels.gpu.prepared import Prepared, prepare_paged
from batchline_kernels.gpu.records import Shape
from batchline_kernels.options import PagedOptions


@triton.jit(do_not_specialize=["members", "offsets", "num_prefixes"])
def merge_cascade_kernel(
    out,  # (seqs, heads, DIM): the tails' results, and then the whole
    tail_lse,  # (seqs, heads)
    prefix_out,  # (members, heads, DIM)
    prefix_lse,  # (members, heads)
    members,
    offsets,  # (num_prefixes + 1,)
    num_prefixes,
    S: tl.constexpr,
):
    HEADS: tl.constexpr = S.KV_HEADS * S.GROUP
    member = tl.program_id(0)
    if member < tl.load(offsets + num_prefixes):  # otherwise it is spare
        head = tl.arange(0, S.ROWS)
        live = head < HEADS
        tail_row = tl.load(members + member).to(tl.int64) * HEADS + head  # [ROWS]
        prefix_row = member.to(tl.int64) * HEADS + head

        lead = tl.load(prefix_lse + prefix_row, mask=live, other=0.0)
        lead -= tl.load(tail_lse + tail_row, mask=live, other=0.0)
        lesser = tl.exp(-tl.abs(lead))  # the weight of one side, where the other's is 1
        share = tl.where(lead > 0, 1.0, lesser) / (1 + lesser)  # the prefix's

        tail = load_vectors(out + tail_row * S.DIM, live, S).to(tl.float32)
        prefix = load_vectors(prefix_out + prefix_row * S.DIM, live, S).to(tl.float32)
        merged = tail + share[:, None] * (prefix - tail)
        store_vectors(out + tail_row * S.DIM, narrow(merged, out.dtype.element_ty), live, S)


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
    """In place of a prepared `paged_decode`."""
    prepare = partial(prepare_paged, k_cache=k_cache, v_cache=v_cache)
    both = PagedOptions(k_scale=k_scale, v_scale=v_scale, return_lse=True)
    prefixes = prepare(
        "chunked_prefill",
        q=q.new_empty((len(cascade.members), *q.shape[1:])),
        block_table=cascade.prefix_table,
        kv_lens=cascade.prefix_lens,
        cu_seqlens_q=cascade.offsets,
        options=both | PagedOptions(causal=False),
    )
    tails = prepare(
        "paged_decode",
        q=q,
        block_table=cascade.tail_table,
        kv_lens=cascade.tail_lens,
        cu_seqlens_q=None,
        options=both | PagedOptions(window=window, sinks=sinks),
    )
    _, heads, dim = q.shape
    shape = Shape(
        ROWS=triton.next_power_of_2(heads),
        KEYS=0,
        EDGE_KEYS=0,
        DIM=dim,
        PADDED_DIM=padded_dim(dim),
        GROUP=heads,
        KV_HEADS=1,
        BLOCK_SIZE=0,
    )
    return Prepared(partial(_launch_cascade, cascade, prefixes, tails, shape), tails.first)


def _launch_cascade(
    cascade: Cascade, prefixes: Prepared, tails: Prepared, shape: Shape, operands: Operands
) -> None:
    prefixes(
        out=prefixes.first.out,
        q=operands.q.data.index_select(0, cascade.members),
        k=operands.k.data,
        v=operands.v.data,
        k_scale=operands.k.scales,
        v_scale=operands.v.scales,
    )
    tails.launch(operands)
    merge_cascade_kernel[(len(cascade.members),)](
        out=operands.out,
        tail_lse=operands.lse,
        prefix_out=prefixes.first.out,
        prefix_lse=prefixes.first.lse,
        members=cascade.members,
        offsets=cascade.offsets,
        num_prefixes=len(cascade.prefix_lens),
        S=shape,
        enable_fp_fusion=True,
    )
