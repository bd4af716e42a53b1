"""What the decoder calls besides attention: operations in plain PyTorch, and collectives.

A backend overrides the operations that it has kernels for.
"""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from batchline_kernels import layer_reference
from batchline_kernels.layer_reference import Groups, Rotation, each_expert_in_turn

Linear = Callable[[Tensor], Tensor]
GroupedLinear = Callable[[Tensor, Groups], Tensor]


class Operations:
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def grouped_linear(self, weights: Tensor, biases: Tensor | None) -> GroupedLinear:
        """Return the function that multiplies each row by its expert's matrix in `weights`."""
        linears = [
            self.linear(weight, None if biases is None else biases[expert])
            for expert, weight in enumerate(weights)
        ]
        return partial(each_expert_in_turn, linears, weights.shape[1])

    def per_head_linear(self, weights: Tensor) -> Linear:
        """Return the product of (tokens, heads, inputs) with these (heads, outputs, inputs)."""
        return lambda x: (x.transpose(0, 1) @ weights.mT).transpose(0, 1)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMSNorm."""
        return layer_reference.add_and_norm(residual, update, weight, eps)

    def rotate(self, qkv: Tensor, heads: int, rotation: Rotation) -> Tensor:
        """Return the first `heads` heads with the rotary embedding. It may overwrite them."""
        return layer_reference.rotate(qkv[:, :heads], rotation)

    def gate(self, gate_up: Tensor, activation: str = "silu") -> Tensor:
        """Return activation(gate) * up. Any other name than silu means GELU in its tanh form."""
        if activation == "silu":
            return layer_reference.silu_and_multiply(gate_up)
        return layer_reference.gelu_and_multiply(gate_up)


class Ranks:
    """The collectives of tensor parallelism, for one rank. `Connection` has those for several."""

    rank = 0
    count = 1

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Return the sum of every rank's tensor. It may overwrite this one."""
        return partial

    def all_gather(self, columns: Tensor) -> Tensor:
        """Return every rank's matrix, side by side."""
        return columns

    def all_reduce_min(self, value: int) -> int:
        """Return the smallest of the ranks' values. The host waits for it."""
        return value
