"""The same operations as fused Triton kernels. Matrix products stay with PyTorch."""

from torch import Tensor

from batchline.model.operations import Operations
from batchline_kernels.gpu.add_and_norm import add_and_norm
from batchline_kernels.gpu.silu_and_multiply import silu_and_multiply


class TritonOperations(Operations):
    def __init__(self, tile_elements: int) -> None:
        self._tile_elements = tile_elements

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return add_and_norm(residual, update, weight, eps, self._tile_elements)

    def gate(self, gate_up: Tensor) -> Tensor:
        return silu_and_multiply(gate_up, self._tile_elements)
