"""Takes named weights to a device, in the form that its operations want."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from batchline.model.operations import Linear, Operations
from batchline.model.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Loader:
    weights: Weights
    operations: Operations
    device: torch.device
    dtype: torch.dtype

    def tensor(self, name: str, *size: int) -> Tensor:
        return self.weights.take(name, *size).to(self.device, self.dtype)

    def linear(self, outputs: Mapping[str, int], *, inputs: int, bias: bool) -> Linear:
        """One matrix from projections that share their input. `outputs` has each one's rows."""
        matrices = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        if not bias:
            return self.operations.linear(torch.cat(matrices), None)
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items()]
        return self.operations.linear(torch.cat(matrices), torch.cat(biases))
