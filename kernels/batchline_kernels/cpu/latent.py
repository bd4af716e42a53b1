"""Absorbed latent attention as kernel calls within a recording, up to its queries and after."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.attention_plan import Heads
from batchline_kernels.cpu.kernel import Kernel, Variable, task_range
from batchline_kernels.cpu.linear import PackedGroups
from batchline_kernels.cpu.recording import Function, Recording, Rows


class HeadGroups(NamedTuple):
    """The variables for a step's `linear.group_by_head`."""

    pairs: Variable
    offsets: Variable

    @classmethod
    def unset(cls) -> "HeadGroups":
        return cls(Variable(torch.int64), Variable(torch.int64))


class Absorption(NamedTuple):
    """The weights between a down projection, which gives the queries and then an entry, and O."""

    q_norm: Tensor | None  # with `q_up`, if the queries have a bottleneck
    q_up: Function | None
    latent_norm: Tensor
    eps: float
    into_queries: PackedGroups
    into_values: PackedGroups

    def record_queries(
        self,
        recording: Recording,
        projected: Rows,
        heads: Heads,
        angles: tuple[Variable, Variable],
        groups: HeadGroups,
    ) -> tuple[Rows, Rows]:
        """Return the absorbed queries and the cache entries, both rotated."""
        nope_dim = self.into_queries.inputs
        rope_dim = heads.dim - heads.value_dim
        q = projected.columns(0, projected.width - heads.dim)
        entries = projected.columns(q.width, heads.dim)
        latents = entries.columns(0, heads.value_dim)
        recording.norm(latents, latents, self.latent_norm, self.eps)
        if self.q_up is not None and self.q_norm is not None:
            recording.norm(q, q, self.q_norm, self.eps)
            q = recording.apply(self.q_up, q, "mixed", heads.queries * (nope_dim + rope_dim))

        plain = recording.rows("update", heads.queries * nope_dim)
        absorbed = recording.rows("absorbed", heads.queries * heads.dim)
        split = _split_queries(
            max_tasks=recording.tokens,
            plain=plain.buffer,
            ropes=absorbed.columns(heads.value_dim, rope_dim).start,
            q=q.start,
            q_stride=q.stride,
            tokens=recording.tokens,
            heads=heads.queries,
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            entry_dim=heads.dim,
        )
        absorb = self.into_queries.call(
            absorbed.buffer, plain.buffer, *groups, out_stride=heads.dim
        )
        recording.steps += [split, absorb]
        for rows, count in ((absorbed, heads.queries), (entries, 1)):
            rotate = rowwise.Rotate(
                x=rows.columns(heads.value_dim, rope_dim).start,
                stride=rows.stride,
                head_stride=heads.dim,
                cos=angles[0],
                sin=angles[1],
                norm_weight=None,
                rows=recording.tokens,
                heads=count,
                dim=rope_dim,
                eps=0.0,
            )
            recording.steps.append(rotate.call())
        return absorbed, entries

    def record_values(self, recording: Recording, attended: Rows, groups: HeadGroups) -> Rows:
        values = recording.rows("projected", self.into_values.groups * self.into_values.outputs)
        recording.steps.append(self.into_values.call(values.buffer, attended.buffer, *groups))
        return values


@Kernel
def _split_queries(a, task, tasks, scratch):
    """Copy each query's start to the matmul's input, and its end to the absorbed query's."""
    for token in task_range(a.tokens, task, tasks):
        for head in range(a.heads):
            q = a.q + (token * a.q_stride + head * (a.nope_dim + a.rope_dim))
            row = token * a.heads + head
            for i in range(a.nope_dim):
                a.plain[row * a.nope_dim + i] = q[i]
            for i in range(a.rope_dim):
                a.ropes[row * a.entry_dim + i] = q[a.nope_dim + i]
