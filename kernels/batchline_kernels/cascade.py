"""Decode in two passes, so that a prefix which several sequences share is read once.

The queries of a prefix's members attend to it together, as one chunk without a mask. Each sequence
attends to its own tail as a decode. The two results are merged by their LSEs. A sink is in the
tail's pass alone, so it counts once. So is the window: every member must fit within it.
"""

from typing import NamedTuple, Protocol, Unpack, cast

import torch
from torch import Tensor

from batchline_kernels.options import ChunkOptions, DecodeOptions, Result


class Cascade(NamedTuple):
    """Under a CUDA graph, members past the last offset are padding, and so are empty prefixes."""

    members: Tensor  # rows of q, prefix by prefix
    offsets: Tensor  # (prefixes + 1,), into `members`
    prefix_table: Tensor  # (prefixes, blocks)
    prefix_lens: Tensor  # (prefixes,)
    tail_table: Tensor  # (seqs, blocks): all the blocks of a sequence that is no member
    tail_lens: Tensor  # (seqs,)


class PagedKernels(Protocol):
    def chunked_prefill(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        kv_lens: Tensor,
        cu_seqlens_q: Tensor,
        **options: Unpack[ChunkOptions],
    ) -> Result: ...

    def paged_decode(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        kv_lens: Tensor,
        **options: Unpack[DecodeOptions],
    ) -> Result: ...


def cascade_decode(
    kernels: PagedKernels,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cascade: Cascade,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Run both passes on any backend, and merge them in PyTorch. No member may be padding."""
    members = cascade.members.long()
    on_prefixes = kernels.chunked_prefill(
        q=q.index_select(0, members),
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=cascade.prefix_table,
        kv_lens=cascade.prefix_lens,
        cu_seqlens_q=cascade.offsets,
        k_scale=k_scale,
        v_scale=v_scale,
        causal=False,
        return_lse=True,
    )
    on_tails = kernels.paged_decode(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=cascade.tail_table,
        kv_lens=cascade.tail_lens,
        k_scale=k_scale,
        v_scale=v_scale,
        window=window,
        sinks=sinks,
        return_lse=True,
    )
    prefix_out, prefix_lse = cast(tuple[Tensor, Tensor], on_prefixes)
    out, tail_lse = cast(tuple[Tensor, Tensor], on_tails)

    share = torch.sigmoid(prefix_lse - tail_lse.index_select(1, members))  # (heads, members)
    tail_out = out.index_select(0, members).to(share.dtype)
    merged = torch.lerp(tail_out, prefix_out.to(share.dtype), share.T[..., None])
    return out.index_copy_(0, members, merged.to(out.dtype))
