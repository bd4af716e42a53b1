"""The two passes of `../cascade.py` as calls within a recording, so that no Python runs between."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from batchline_kernels.cpu.attention import Attention, attention_calls
from batchline_kernels.cpu.attention_plan import Chunk, Heads, Mask, Plan, make_plan, variable_plan
from batchline_kernels.cpu.kernel import Call, Kernel, Kind, Operand, Variable, task_range
from batchline_kernels.cpu.machine import LANES
from batchline_kernels.cpu.simd import load, splat, store

UNMASKED = Mask.of(window=None, lookahead=None)


class Prefixes(NamedTuple):
    """A step's shared prefixes. Their blocks are in the same flat table as the tails'."""

    members: Tensor  # int32 tokens of the stream, prefix by prefix
    chunks: Sequence[Chunk]  # a chunk's tokens are its members


class _Members(NamedTuple):
    """The variables of the tokens that share a prefix."""

    members: Variable
    member_count: Variable
    tokens: Variable
    q: Variable  # (members, heads, dim)
    out: Variable  # (members, heads, value_dim)
    lse: Variable  # (heads, members)
    tail_lse: Variable  # (heads, tokens)


class RecordedCascade:
    """A cascade's calls and variables, for every layer with these heads and one block table."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._plan = variable_plan()
        kinds: tuple[Kind, ...] = (torch.int32, int, int, *[torch.float32] * 4)
        self._members = _Members._make(map(Variable, kinds))

    def calls(self, tails: Attention, plan: Plan, mask: Mask) -> list[Call]:
        """Return calls to use in place of `attention_calls`, where `plan` covers the tails."""
        members = self._members
        arguments: dict[str, Any] = {
            "stream_q": tails.q,
            "stream_q_stride": tails.q_stride,
            "stream_out": tails.out,  # the tails' results, and then the merged ones
            "heads": self._heads.queries,
            "dim": self._heads.dim,
            "value_dim": self._heads.value_dim,
            **members._asdict(),
        }
        prefixes = tails._replace(
            out=members.out,
            q=members.q,
            q_stride=self._heads.queries * self._heads.dim,
            sinks=None,
            lse=members.lse,
            lse_stride=members.member_count,
        )
        tails = tails._replace(lse=members.tail_lse, lse_stride=members.tokens)
        return [
            _gather_queries(max_tasks=members.member_count, **arguments),
            *attention_calls(prefixes, self._plan, self._heads, UNMASKED),
            *attention_calls(tails, plan, self._heads, mask),
            _merge_prefixes(max_tasks=members.member_count, **arguments),
        ]

    def values(self, prefixes: Prefixes, tokens: int) -> dict[Operand, Operand]:
        """Return the value of each of the cascade's variables for one step."""
        heads, _, dim, value_dim = self._heads
        count = len(prefixes.members)
        shapes = ((count, heads, dim), (count, heads, value_dim), (heads, count), (heads, tokens))
        buffers = (torch.empty(shape, dtype=torch.float32) for shape in shapes)
        plan = make_plan(prefixes.chunks, self._heads, UNMASKED)
        values = (prefixes.members, count, tokens, *buffers, *plan)
        return dict(zip((*self._members, *self._plan), values, strict=True))


@Kernel
def _gather_queries(a, task, tasks, scratch):
    width = a.heads * a.dim
    for member in task_range(a.member_count, task, tasks):
        source = a.stream_q + a.members[member] * a.stream_q_stride
        for i in range(0, width, LANES):
            store(a.q + (member * width + i), load(source + i, LANES))


@Kernel
def _merge_prefixes(a, task, tasks, scratch):
    for member in task_range(a.member_count, task, tasks):
        token = a.members[member]
        for head in range(a.heads):
            lse_gap = a.lse[head * a.member_count + member] - a.tail_lse[head * a.tokens + token]
            prefix_weight = splat(float32(1 / (1 + math.exp(-lse_gap))), LANES)
            prefix = a.out + (member * a.heads + head) * a.value_dim
            out = a.stream_out + (token * a.heads + head) * a.value_dim
            for d in range(0, a.value_dim, LANES):
                tail = load(out + d, LANES)
                store(out + d, tail + prefix_weight * (load(prefix + d, LANES) - tail))
