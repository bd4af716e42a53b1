"""A mixture of experts as kernel calls within a recording, from its routing to its weighted sum."""

import math
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.kernel import Kernel, helper, task_range
from batchline_kernels.cpu.linear import PackedGroups
from batchline_kernels.cpu.merge import LOWEST
from batchline_kernels.cpu.pointers import is_given
from batchline_kernels.cpu.recording import Function, GatedMlp, Recording, Rows


class Routing(NamedTuple):
    """How logits choose experts: by a softmax, or with `bias` by sigmoids in the best groups."""

    active: int
    normalise: bool  # whether a token's shares sum to 1, before `scales`
    scales: Tensor  # float32, (experts,)
    bias: Tensor | None = None  # float32, (experts,). It changes the choice, but not the shares
    groups: int = 1
    active_groups: int = 1


class BranchNorms(NamedTuple):
    """The weights of a norm before the router and each branch, and of one after each branch."""

    router: Tensor
    shared: Tensor
    routed: Tensor
    after_shared: Tensor
    after_routed: Tensor


class RoutedMlp(NamedTuple):
    router: Function
    routing: Routing
    gate_up: PackedGroups
    down: PackedGroups
    is_gelu: bool
    shared: GatedMlp | None

    def record(self, recording: Recording, x: Rows) -> Rows:
        """Record the sum of the routed experts and the shared one."""
        shared = self.shared and recording.gated_mlp(self.shared, x, "shared")
        logits = recording.apply(self.router, x, "logits", self.down.groups)
        return self._record_routed(recording, x, logits, shared)

    def record_between_norms(
        self, recording: Recording, residual: Rows, norms: BranchNorms, eps: float
    ) -> Rows:
        """Record the same with each branch between its own norms, and summed over the ranks."""
        assert self.shared is not None
        x = recording.rows("branch input", residual.width)
        recording.norm(x, residual, norms.shared, eps)
        shared = recording.summed(recording.gated_mlp(self.shared, x, "update"), "shared")
        total = recording.rows("branches", residual.width)
        recording.norm(total, shared, norms.after_shared, eps)

        recording.norm(x, residual, norms.router, eps)
        logits = recording.apply(self.router, x, "logits", self.down.groups)
        recording.norm(x, residual, norms.routed, eps)
        routed = recording.summed(self._record_routed(recording, x, logits, None), "mixed")
        # Only this kernel's addition is wanted: nothing reads its own norm of the total.
        weight = norms.after_routed
        recording.norm(x, total, weight, eps, update=routed, update_weight=weight)
        return total

    def _record_routed(
        self, recording: Recording, x: Rows, logits: Rows, addend: Rows | None
    ) -> Rows:
        """Record the routed experts' result, plus `addend`. The rows of `x` must be dense."""
        tokens = recording.tokens
        active = self.routing.active
        experts = self.down.groups
        width = self.down.inputs
        chosen = recording.rows("chosen", active, torch.int64).buffer
        shares = recording.rows("shares", active).buffer
        gate_up = recording.rows("projected", active * 2 * width).buffer
        gated = recording.rows("mixed", active * width).buffer
        results = recording.rows("projected", active * x.width).buffer
        out = recording.rows("update", x.width)
        pairs = recording.rows("pairs", active, torch.int64).buffer
        offsets = torch.empty(experts + 1, dtype=torch.int64)
        route = _route(
            max_tasks=tokens,
            scratch_floats=2 * experts + self.routing.groups,
            chosen=chosen,
            shares=shares,
            logits=logits.buffer,
            stride=logits.stride,
            tokens=tokens,
            experts=experts,
            **self.routing._asdict(),
        )
        group = _group(
            max_tasks=1,
            chosen=chosen,
            tokens=tokens,
            active=active,
            experts=experts,
            pairs=pairs,
            offsets=offsets,
        )
        gate = rowwise.Gate(gated, gate_up, 2 * width, tokens, width, self.is_gelu, repeats=active)
        combine = _combine(
            max_tasks=tokens,
            out=out.buffer,
            results=results,
            shares=shares,
            addend=None if addend is None else addend.buffer,
            addend_stride=0 if addend is None else addend.stride,
            tokens=tokens,
            active=active,
            width=x.width,
        )
        recording.steps += [
            route,
            group,
            self.gate_up.call(gate_up, x.buffer, pairs, offsets, pairs_per_row=active),
            gate.call(),
            self.down.call(results, gated, pairs, offsets),
            combine,
        ]
        return out


@Kernel
def _route(a, task, tasks, scratch):
    scores = scratch
    merits = scratch + a.experts  # by which the experts are chosen
    for token in task_range(a.tokens, task, tasks):
        logits = a.logits + token * a.stride
        if is_given(a.bias):
            for expert in range(a.experts):
                scores[expert] = 1 / (1 + math.exp(-logits[expert]))
                merits[expert] = scores[expert] + a.bias[expert]
            if a.active_groups < a.groups:
                _drop_groups(a, merits, merits + a.experts)
        else:
            _softmax(scores, logits, a.experts)
            merits = logits

        chosen = a.chosen + token * a.active
        total = float32(1e-20)
        for rank in range(a.active):
            chosen[rank] = _take_best(merits, a.experts)
            total += scores[chosen[rank]]
        for rank in range(a.active):
            share = scores[chosen[rank]] / (total if a.normalise else float32(1))
            a.shares[token * a.active + rank] = share * a.scales[chosen[rank]]


@helper
def _softmax(out, logits, count):
    best = logits[0]
    for i in range(count):
        best = max(best, logits[i])
    total = float32(0)
    for i in range(count):
        out[i] = math.exp(logits[i] - best)
        total += out[i]
    for i in range(count):
        out[i] /= total


@helper
def _drop_groups(a, merits, group_merits):
    """Put last the experts outside the best groups. A group's merit is that of its best two."""
    size = a.experts // a.groups
    for group in range(a.groups):
        first = second = LOWEST
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(first, merits[expert]))
            first = max(first, merits[expert])
        group_merits[group] = first + second
    for _ in range(a.active_groups):
        _take_best(group_merits, a.groups)
    for group in range(a.groups):
        if group_merits[group] != -math.inf:
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = LOWEST


@helper
def _take_best(merits, count):
    """Return the index of the largest, which becomes -inf. It is in range even among NaNs."""
    best = 0
    for i in range(count):
        if merits[i] > merits[best]:
            best = i
    merits[best] = -math.inf
    return best


@Kernel
def _group(a, task, tasks, scratch):
    """Compute `layer_reference.group_by_expert` by a counting sort."""
    count = a.tokens * a.active
    for expert in range(a.experts + 1):
        a.offsets[expert] = 0
    for pair in range(count):
        a.offsets[a.chosen[pair]] += 1
    for expert in range(a.experts):
        a.offsets[expert + 1] += a.offsets[expert]
    for pair in range(
        count - 1, -1, -1
    ):  # which takes each offset from its group's end to its start
        a.offsets[a.chosen[pair]] -= 1
        a.pairs[a.offsets[a.chosen[pair]]] = pair


@Kernel
def _combine(a, task, tasks, scratch):
    for token in task_range(a.tokens, task, tasks):
        out = a.out + token * a.width
        for i in range(a.width):
            out[i] = a.addend[token * a.addend_stride + i] if is_given(a.addend) else float32(0)
        for pair in range(token * a.active, (token + 1) * a.active):
            share = a.shares[pair]
            result = a.results + pair * a.width
            for i in range(a.width):
                out[i] += share * result[i]
