"""Kernel calls over a step's tokens, noted once and run many times, and the buffers between them.

What has no kernel is a Python function within the recording. Each run of kernel calls between such
functions becomes one `Program`.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.kernel import Call, Offset, Value, Variable
from batchline_kernels.cpu.linear import PackedLinear
from batchline_kernels.cpu.program import Program

Values = Mapping[Variable, Value]
Run = Callable[[Values], None]
Function = Callable[[Tensor], Tensor]  # takes and returns (tokens, width)


class Rows(NamedTuple):
    """The columns of a buffer that one operation uses. There is a row for each token."""

    buffer: Variable
    width: int
    stride: int
    first: int = 0

    @property
    def start(self) -> Offset:
        return Offset(self.buffer, self.first)

    def columns(self, first: int, width: int) -> "Rows":
        return self._replace(first=self.first + first, width=width)

    def tensor(self, values: Values, count: int) -> Tensor:
        memory = cast(Tensor, values[self.buffer])
        return memory.as_strided((count, self.width), (self.stride, 1), self.first)


class GatedMlp(NamedTuple):
    gate_up: Function
    down: Function
    width: int
    is_gelu: bool


class Recording:
    """Each method adds an operation, and returns where its result will be: in a named buffer."""

    def __init__(self, sum_over_ranks: Function | None) -> None:
        self.tokens = Variable(int)
        self.steps: list[Call | Run] = []
        self._sum_over_ranks = sum_over_ranks
        self._buffers: dict[str, Variable] = {}
        self._max_strides: dict[Variable, int] = {}

    def __call__(self, tokens: int, values: dict[Any, Any]) -> None:
        """Run the steps, after adding new buffers to the values of the other variables."""
        values[self.tokens] = tokens
        for buffer, stride in self._max_strides.items():
            values[buffer] = torch.empty(tokens * stride, dtype=cast(torch.dtype, buffer.kind))
        for run in self._runs:
            run(values)

    @cached_property
    def _runs(self) -> list[Run]:
        runs: list[Run] = []
        for are_calls, group in groupby(self.steps, key=lambda step: isinstance(step, Call)):
            steps: list[Any] = list(group)
            runs += [Program(steps)] if are_calls else steps
        return runs

    def rows(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Rows:
        buffer = self._buffers.setdefault(name, Variable(dtype))
        self._max_strides[buffer] = max(self._max_strides.get(buffer, 0), width)
        return Rows(buffer, width, stride=width)

    def apply(self, function: Function, x: Rows, target: str, width: int) -> Rows:
        """Record function(x), as kernel calls for our matmul and otherwise in Python."""
        if isinstance(function, PackedLinear):
            padded = self.rows(target, function.padded_outputs)
            self.steps += function.calls(
                out=padded.buffer,
                x=x.start,
                x_stride=x.stride,
                staged=self.rows("staged", function.staged_floats).buffer,
                rows=self.tokens,
            )
            return padded.columns(0, width)

        out = self.rows(target, width)
        tokens = self.tokens

        def in_python(values: Values) -> None:
            count = cast(int, values[tokens])
            out.tensor(values, count).copy_(function(x.tensor(values, count).contiguous()))

        self.steps.append(in_python)
        return out

    def summed(self, x: Rows, target: str) -> Rows:
        if self._sum_over_ranks is None:
            return x
        return self.apply(self._sum_over_ranks, x, target, x.width)

    def norm(
        self,
        out: Rows,
        x: Rows,
        weight: Tensor,
        eps: float,
        update: Rows | None = None,
        update_weight: Tensor | None = None,
        scalar: float = 1.0,
    ) -> Rows:
        """Record a `rowwise.Norm`, whose residual is `x`."""
        norm = rowwise.Norm(
            out=out.start,
            out_stride=out.stride,
            residual=x.start,
            residual_stride=x.stride,
            update=None if update is None else update.start,
            update_stride=0 if update is None else update.stride,
            weight=dense(weight),
            rows=self.tokens,
            width=x.width,
            eps=float(eps),
            update_weight=None if update_weight is None else dense(update_weight),
            scalar=float(scalar),
        )
        self.steps.append(norm.call())
        return out

    def gated_mlp(self, mlp: GatedMlp, x: Rows, target: str) -> Rows:
        gate_up = self.apply(mlp.gate_up, x, "projected", 2 * mlp.width)
        gated = self.rows("mixed", mlp.width)
        gate = rowwise.Gate(
            out=gated.buffer,
            gate_up=gate_up.buffer,
            stride=gate_up.stride,
            rows=self.tokens,
            width=mlp.width,
            is_gelu=mlp.is_gelu,
        )
        self.steps.append(gate.call())
        return self.apply(mlp.down, gated, target, x.width)


def dense(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()
