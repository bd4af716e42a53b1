"""Takes a rank's share of named weights to a device, in the form that its operations want."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.model.operations import Linear, Operations, Ranks
from batchline.model.weights import Dimension, Weights
from batchline.spec.model import Share, share_of

UNFUSED_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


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
        activate = UNFUSED_ACTIVATIONS[activation]

        def gate_of(gate_up: Tensor) -> Tensor:
            gate, up = gate_up.chunk(2, -1)
            return activate(gate) * up

        return gate_of

    def tensor(self, name: str, *size: Dimension) -> Tensor:
        return self.weights.take(name, *size).to(self.device, self.dtype)

    def summed_bias(self, name: str, *size: int) -> Tensor | None:
        """Load the bias of a product that is all-reduced. Only rank 0 adds it."""
        bias = self.tensor(name, *size)
        return bias if self.ranks.rank == 0 else None

    def linear(self, outputs: Mapping[str, Dimension], *, inputs: int, bias: bool) -> Linear:
        """Load projections that share their input as one matrix. `outputs` has each one's rows."""
        matrices = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        if not bias:
            return self.operations.linear(torch.cat(matrices), None)
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items()]
        return self.operations.linear(torch.cat(matrices), torch.cat(biases))

    def partial_linear(self, name: str, *, outputs: int, inputs: Share, bias: bool) -> Linear:
        """Load a row-parallel projection, whose results are to be summed over the ranks."""
        matrix = self.tensor(f"{name}.weight", outputs, inputs)
        summed_bias = self.summed_bias(f"{name}.bias", outputs) if bias else None
        return self.operations.linear(matrix, summed_bias)
