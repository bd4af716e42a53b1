"""Takes a rank's share of named weights to a device, in the form that its operations want."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.model.operations import Linear, Operations, Ranks
from batchline.model.weights import Dimension, Weights
from batchline.spec.model import ModelSpec, Share, share_of

TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
UNFUSED_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Projection(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Projection":
        """Apply a change of the outputs to both."""
        return Projection(change(self.weight), None if self.bias is None else change(self.bias))


@dataclass(frozen=True, kw_only=True)
class Loader:
    weights: Weights
    operations: Operations
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks = field(default_factory=Ranks)

    def share(self, count: int) -> Share:
        return share_of(count, self.ranks.rank, self.ranks.count)

    def gate(self, activation: str) -> Callable[[Tensor], Tensor]:
        """Return the function from a fused (gate, up) projection to activation(gate) * up."""
        if activation == "silu":
            return self.operations.gate
        if activation in TANH_GELUS:
            return partial(self.operations.gate, activation=activation)
        activate = UNFUSED_ACTIVATIONS[activation]

        def gate_of(gate_up: Tensor) -> Tensor:
            gate, up = gate_up.chunk(2, -1)
            return activate(gate) * up

        return gate_of

    def tensor(self, name: str, *size: Dimension) -> Tensor:
        return self.weights.take(name, *size).to(self.device, self.dtype)

    def float32(self, name: str, *size: Dimension) -> Tensor:
        return self.weights.take(name, *size).to(self.device, torch.float32)

    def norm(self, name: str, model: ModelSpec, width: int | None = None) -> Tensor:
        """Load a norm's weight. With an offset it is float32, which keeps the stored digits."""
        if model.norm_offset:
            return self.float32(f"{name}.weight", width or model.hidden) + model.norm_offset
        return self.tensor(f"{name}.weight", width or model.hidden)

    def summed_bias(self, name: str, *size: int) -> Tensor | None:
        """Load the bias of a product that is all-reduced. Only rank 0 adds it."""
        bias = self.tensor(name, *size)
        return bias if self.ranks.rank == 0 else None

    def projections(
        self, outputs: Mapping[str, Dimension], inputs: int, bias: bool = False
    ) -> list[Projection]:
        """Load projections that share their input. `outputs` has each one's rows."""
        weights = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [
            self.tensor(f"{name}.bias", rows) if bias else None for name, rows in outputs.items()
        ]
        return list(map(Projection, weights, biases))

    def fuse(self, *parts: Projection) -> Linear:
        """Join projections that share their input into one matrix."""
        weight = torch.cat([part.weight for part in parts])
        if all(part.bias is None for part in parts):
            return self.operations.linear(weight, None)
        biases = [weight.new_zeros(len(rows)) if bias is None else bias for rows, bias in parts]
        return self.operations.linear(weight, torch.cat(biases))

    def linear(self, outputs: Mapping[str, Dimension], *, inputs: int, bias: bool) -> Linear:
        return self.fuse(*self.projections(outputs, inputs, bias))

    def partial_linear(self, name: str, *, outputs: int, inputs: Share, bias: bool) -> Linear:
        """Load a row-parallel projection, whose results are to be summed over the ranks."""
        matrix = self.tensor(f"{name}.weight", outputs, inputs)
        summed_bias = self.summed_bias(f"{name}.bias", outputs) if bias else None
        return self.operations.linear(matrix, summed_bias)
