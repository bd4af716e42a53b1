"""The same operations on Numba, for float32 on a CPU."""

import platform

import torch
from torch import Tensor

from batchline.model.operations import Linear, Operations
from batchline_kernels.cpu import follow_torch_threads, matmul, rowwise
from batchline_kernels.cpu.simd import LANES
from batchline_kernels.layer_reference import Rotation, norm_heads


class CpuOperations(Operations):
    def __init__(self) -> None:
        # The matmul is tuned for x86. Elsewhere PyTorch's BLAS may use matrix units.
        self.prepack = platform.machine().lower() in ("x86_64", "amd64")

    def begin_step(self) -> None:
        follow_torch_threads()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if not self.prepack:
            return super().linear(weight, bias)
        panels = matmul.pack(weight.numpy())
        outputs = len(weight)
        padded = len(panels) * matmul.WIDTH

        def apply(x: Tensor) -> Tensor:
            out = torch.empty(x.shape[0], padded, dtype=x.dtype)
            matmul.matmul(out.numpy(), x.numpy(), panels)
            out = out if padded == outputs else out[:, :outputs].contiguous()
            return out if bias is None else out.add_(bias)

        return apply

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual += update
        out = torch.empty_like(residual)
        rowwise.rms_norm(out.numpy(), residual.numpy(), weight.numpy(), eps)
        return out

    def rotate(self, qkv: Tensor, heads: int, rotation: Rotation) -> Tensor:
        qk = qkv[:, :heads]
        if rotation.norm_weight is not None:
            qk.copy_(norm_heads(qk, rotation))
        rowwise.rotate_in_place(qkv.numpy(), heads, rotation.cos.numpy(), rotation.sin.numpy())
        return qk

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        if width % (2 * LANES):
            return super().gate(gate_up)
        out = torch.empty(rows, width // 2, dtype=gate_up.dtype)
        rowwise.silu_and_multiply(out.numpy(), gate_up.numpy())
        return out
