"""Steps that hold both decodes and a chunk, run as one launch and as a kernel for each part."""

import math
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

import batchline_kernels
from batchline_kernels.gpu.mixed_attention import mixed_attention
from batchline_kernels.verification.cases import Case
from helpers.contestant import Contestant, repacking


class Part(NamedTuple):
    q: Tensor
    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor


def one_launch(case: Case) -> Contestant:
    run = partial(mixed_attention, *case.arguments)
    return repacking(run, lambda out: cast(Tensor, out))


def separate_launches(case: Case) -> Contestant:
    """The case's decodes come first, as in the engine's batches."""
    count = case.q_lens.count(1)
    decodes = _part(case, first=0, end=count)
    chunks = _part(case, first=count, end=len(case.q_lens))

    def run() -> list[Tensor]:
        decoded = batchline_kernels.paged_decode(
            q=decodes.q,
            k_cache=case.k,
            v_cache=case.v,
            block_table=decodes.block_table,
            kv_lens=decodes.kv_lens,
        )
        prefilled = batchline_kernels.chunked_prefill(
            q=chunks.q,
            k_cache=case.k,
            v_cache=case.v,
            block_table=chunks.block_table,
            kv_lens=chunks.kv_lens,
            cu_seqlens_q=chunks.cu_seqlens_q,
        )
        return [cast(Tensor, decoded), cast(Tensor, prefilled)]

    return repacking(run, torch.cat)


def _part(case: Case, first: int, end: int) -> Part:
    assert case.pages is not None
    first_row = sum(case.q_lens[:first])
    end_row = sum(case.q_lens[:end])
    width = math.ceil(max(case.kv_lens[first:end]) / case.k.shape[1])
    return Part(
        q=case.q[first_row:end_row],
        block_table=case.pages.block_table[first:end, :width].contiguous(),
        kv_lens=case.pages.kv_lens[first:end],
        cu_seqlens_q=case.cu_seqlens_q[first : end + 1] - first_row,
    )
