"""Holds a benchmark's output to the tolerance rule, where all of it would not fit in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.tolerance import assert_matches

CHECKED_QUERIES = 32


class Operands(NamedTuple):
    """Each is (..., tokens, heads, dim)."""

    q: Tensor
    k: Tensor
    v: Tensor


def sequences(case: Case) -> list[Operands]:
    """Each sequence's queries, keys and values, gathered and dequantised."""
    queries = case.q.split(list(case.q_lens))
    keys = _gather(case, case.k, case.options.get("k_scale"))
    values = _gather(case, case.v, case.options.get("v_scale"))
    return [Operands(q, k, v) for q, k, v in zip(queries, keys, values, strict=True)]


def blocks_in_use(case: Case, block_table: Tensor) -> list[Tensor]:
    block_size = case.k.shape[1]
    return [
        row[: math.ceil(length / block_size)]
        for row, length in zip(block_table, case.kv_lens, strict=True)
    ]


def check(case: Case, out: Tensor) -> None:
    """Checks the first and the last queries of the first, the last and the longest sequence."""
    operands = sequences(case)
    outputs = out.split(list(case.q_lens))
    longest = case.kv_lens.index(max(case.kv_lens))
    for seq in {0, len(operands) - 1, longest}:
        q, k, v = operands[seq]
        for end in {min(CHECKED_QUERIES, len(q)), len(q)}:
            rows = slice(max(0, end - CHECKED_QUERIES), end)
            visible = len(k) - len(q) + end
            lone = _lone_sequence(q[rows], k[:visible], v[:visible], case.options.get("window"))
            assert_matches(lone, outputs[seq][rows])


def _gather(case: Case, stored: Tensor, scales: Tensor | None) -> list[Tensor]:
    if case.pages is None:
        return list(stored.split(list(case.kv_lens)))
    gathered = []
    tables = blocks_in_use(case, case.pages.block_table)
    for blocks, length in zip(tables, case.kv_lens, strict=True):
        rows = stored[blocks]
        if scales is not None:
            rows = rows.float() * scales[blocks][..., None]
        gathered.append(rows.flatten(0, 1)[:length].to(case.q.dtype))
    return gathered


def _lone_sequence(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Case:
    return Case(
        kernel="ragged_prefill",
        q_lens=[len(q)],
        kv_lens=[len(k)],
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=torch.tensor([0, len(q)], device=q.device),
        cu_seqlens_k=torch.tensor([0, len(k)], device=q.device),
        pages=None,
        options={"window": window},
    )
