"""The backend on our Numba kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchline.config import EngineConfig
from batchline.model.decoder import Decoder
from batchline.model.operations import GroupedLinear, Linear, Operations
from batchline.runtime.backends.base import Backend, Forward, Supports
from batchline.runtime.backends.cpu_forward import CachedLayer, CpuForward
from batchline_kernels import cpu
from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.kernel import ABSENT
from batchline_kernels.cpu.linear import (
    Arena,
    PackedGroups,
    PerHeadLinear,
    is_ours_fastest,
    make_linear,
)
from batchline_kernels.cpu.program import run
from batchline_kernels.cpu.recording import dense
from batchline_kernels.layer_reference import Rotation


class CpuBackend(Backend):
    name = "cpu"
    kernels = cpu
    supports = Supports(gpu=False)

    def __init__(self, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        self.operations = CpuOperations()

    def fuse(self, decoder: Decoder, layers: Sequence[CachedLayer]) -> Forward:
        return CpuForward(decoder, layers, self.dtype)


class CpuOperations(Operations):
    """The decoder's operations in Numba. They compute in float32, and return their input's type."""

    def __init__(self) -> None:
        self._arena = Arena()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return make_linear(weight, bias, self._arena)

    def grouped_linear(self, weights: Tensor, biases: Tensor | None) -> GroupedLinear:
        if is_ours_fastest(weights.dtype):
            return PackedGroups(weights, biases, self._arena)
        return super().grouped_linear(weights, biases)

    def per_head_linear(self, weights: Tensor) -> Linear:
        if is_ours_fastest(weights.dtype):
            return PerHeadLinear(PackedGroups(weights, None, self._arena))
        return super().per_head_linear(weights)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows, width = residual.shape
        wide = dense(residual)
        out = torch.empty_like(wide)
        norm = rowwise.Norm(
            out=out,
            out_stride=width,
            residual=wide,
            residual_stride=width,
            update=ABSENT if update is None else dense(update),
            update_stride=width,
            weight=dense(weight),
            rows=rows,
            width=width,
            eps=float(eps),
        )
        run(norm.call())
        if wide is not residual:
            residual.copy_(wide)
        return out.to(residual.dtype)

    def rotate(self, qkv: Tensor, heads: int, rotation: Rotation) -> Tensor:
        rows, all_heads, dim = qkv.shape
        wide = dense(qkv)
        rotate = rowwise.Rotate(
            x=wide,
            stride=all_heads * dim,
            head_stride=dim,
            cos=dense(rotation.cos),
            sin=dense(rotation.sin),
            norm_weight=ABSENT if rotation.norm_weight is None else dense(rotation.norm_weight),
            rows=rows,
            heads=heads,
            dim=dim,
            eps=float(rotation.eps),
        )
        run(rotate.call())
        return wide[:, :heads].to(qkv.dtype)

    def gate(self, gate_up: Tensor, activation: str = "silu") -> Tensor:
        rows, both = gate_up.shape
        out = torch.empty(rows, both // 2, dtype=torch.float32)
        gate = rowwise.Gate(
            out=out,
            gate_up=dense(gate_up),
            stride=both,
            rows=rows,
            width=both // 2,
            is_gelu=activation != "silu",
        )
        run(gate.call())
        return out.to(gate_up.dtype)


BACKEND = CpuBackend
