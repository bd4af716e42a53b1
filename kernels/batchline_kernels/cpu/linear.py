"""Linear layers on the CPU: chooses a matrix's matmul, and packs its weights for ours.

Decode is bound by reading the weights, so they are kept in the narrowest type that rounds none.
Those of a bfloat16 checkpoint take half the bytes even in a float32 model, and are widened in
registers: the result is the same, bit for bit.
"""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchline_kernels.cpu import machine
from batchline_kernels.cpu.kernel import UNLIMITED, Call, Operand, Variable
from batchline_kernels.cpu.machine import LINE_BYTES
from batchline_kernels.cpu.matmul import (
    BAND_ROWS,
    BLOCK_K,
    BLOCK_N,
    PARTS,
    ROW_STRIDE,
    multiply_groups,
    multiply_panels,
    stage_rows,
)
from batchline_kernels.cpu.program import Program, run
from batchline_kernels.layer_reference import Groups

NARROW = (torch.bfloat16, torch.float16) if machine.CONVERTS_FLOAT16 else (torch.bfloat16,)


class Arena:
    """Hands out memory from large slabs, for which NumPy asks the system for huge pages.

    A small model's matrices are each below a huge page. Memory not yet handed out is not resident.
    """

    SLAB_BYTES = 2**26

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape.numel() * dtype.itemsize
        if len(self._free) < size + LINE_BYTES:
            # glibc keeps the holes that the unpacked copies leave: as much again as the model.
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            self._free = np.empty(max(size + LINE_BYTES, self.SLAB_BYTES), np.uint8)
        start = -self._free.ctypes.data % LINE_BYTES
        taken = self._free[start : start + size]
        self._free = self._free[start + size :]
        return torch.from_numpy(taken).view(dtype).view(shape)


@dataclass(frozen=True)
class OneDnnLinear:
    weight: Tensor  # bfloat16, in oneDNN's own layout
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        narrow = x.bfloat16().contiguous()
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            narrow, self.weight, self.bias, "none", [], ""
        )
        return out.to(x.dtype)


@dataclass(frozen=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias).to(x.dtype)


def make_linear(weight: Tensor, bias: Tensor | None, arena: Arena) -> Callable[[Tensor], Tensor]:
    """Return our matmul for a matrix, or PyTorch's where that has matrix units to use.

    Each takes (rows, inputs) of any float type, and returns that type.
    """
    if is_ours_fastest(weight.dtype):
        return PackedLinear(weight, bias, arena)
    if machine.IS_X86:
        return OneDnnLinear(torch.ops.mkldnn._reorder_linear_weight(weight, None), bias)
    return TorchLinear(weight, bias)


def is_ours_fastest(dtype: torch.dtype) -> bool:
    """Return False where PyTorch's matmul may have matrix units for weights of this type."""
    return machine.IS_X86 and not (machine.HAS_AMX and dtype == torch.bfloat16)


class PackedMatrices:
    """A packed copy of (groups, outputs, inputs) matrices and their biases, for our own matmul.

    Inputs are padded with zeros to whole K blocks, and outputs to whole panels. With
    `dot_instruction`, a bfloat16 matrix rounds its inputs to bfloat16 too.
    """

    def __init__(
        self,
        weights: Tensor,
        biases: Tensor | None,
        arena: Arena,
        dot_instruction: bool = machine.HAS_BFLOAT16_DOT,
    ) -> None:
        self.groups, self.outputs, self.inputs = weights.shape
        in_pairs = dot_instruction and weights.dtype == torch.bfloat16
        if in_pairs:
            padded = _padded(weights, columns=self.inputs + self.inputs % 2)
            self.weights = _pack(padded.contiguous().view(torch.int32), arena)
        else:
            self.weights = _pack(_narrowest(weights), arena)
        _, k_blocks, panels, steps, _ = self.weights.shape
        self.padded_outputs = panels * BLOCK_N
        self.staged_floats = k_blocks * ROW_STRIDE  # for each row
        bias = torch.zeros(self.groups, self.padded_outputs, dtype=torch.float32)
        if biases is not None:
            bias[:, : self.outputs] = biases
        self._for_staging: dict[str, Any] = {
            "inputs": self.inputs,
            "k_blocks": k_blocks,
            "block_inputs": 2 * steps if in_pairs else steps,
            "to_bfloat16": in_pairs,
        }
        self._for_multiplying: dict[str, Any] = {
            "weights": self.weights,
            "bias": bias,
            "k_blocks": k_blocks,
            "panels": panels,
            "steps": steps,
        }

    def _check_inputs(self, x: Tensor) -> None:
        if x.shape[1] != self.inputs:
            raise ValueError(f"x has {x.shape[1]} columns, but the matrix takes {self.inputs}")


class PackedLinear(PackedMatrices):
    """Our own matmul for one (outputs, inputs) matrix."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        arena: Arena,
        dot_instruction: bool = machine.HAS_BFLOAT16_DOT,
    ) -> None:
        super().__init__(weight[None], bias, arena, dot_instruction)
        self._out = Variable(torch.float32)
        self._x = Variable(torch.float32)
        self._staged = Variable(torch.float32)
        self._rows = Variable(int)

    def __call__(self, x: Tensor) -> Tensor:
        """Return x @ weight.T + bias, in x's type."""
        self._check_inputs(x)
        rows = len(x)
        out = torch.empty(rows, self.padded_outputs, dtype=torch.float32)
        self._program(
            {
                self._out: out,
                self._x: x.float().contiguous(),
                self._staged: torch.empty(rows * self.staged_floats, dtype=torch.float32),
                self._rows: rows,
            }
        )
        if self.padded_outputs > self.outputs:
            out = out[:, : self.outputs].contiguous()
        return out if x.dtype == out.dtype else out.to(x.dtype)

    @cached_property
    def _program(self) -> Program:
        return Program(self.calls(self._out, self._x, self.inputs, self._staged, self._rows))

    def calls(
        self, out: Variable, x: Operand, x_stride: int, staged: Variable, rows: Variable
    ) -> list[Call]:
        """Return the kernel calls that stage x, and write its padded outputs to `out`."""
        stage = stage_rows(
            max_tasks=rows, staged=staged, x=x, x_stride=x_stride, rows=rows, **self._for_staging
        )
        multiply = multiply_panels(
            max_tasks=UNLIMITED,
            tasks_per_thread=PARTS,
            out=out,
            staged=staged,
            rows=rows,
            **self._for_multiplying,
        )
        return [stage, multiply]


class PackedGroups(PackedMatrices):
    """Our own matmul for a layer's experts: one kernel call for all of their matrices."""

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        """Return `layer_reference.grouped_matmul`, in x's type."""
        self._check_inputs(x)
        out = torch.empty(len(groups.pairs), self.outputs, dtype=torch.float32)
        pairs, offsets = (each.contiguous() for each in groups)
        run(self.call(out, x.float().contiguous(), pairs, offsets, len(pairs) // max(len(x), 1)))
        return out.to(x.dtype)

    def call(
        self,
        out: Operand,
        x: Operand,
        pairs: Operand,
        offsets: Operand,
        pairs_per_row: int = 1,
        out_stride: int | None = None,
    ) -> Call:
        return multiply_groups(
            max_tasks=UNLIMITED,
            tasks_per_thread=PARTS,
            scratch_floats=BAND_ROWS * (self.staged_floats + self.padded_outputs),
            out=out,
            out_stride=out_stride or self.outputs,
            x=x,
            pairs=pairs,
            offsets=offsets,
            pairs_per_row=pairs_per_row,
            groups=self.groups,
            outputs=self.outputs,
            **self._for_staging | self._for_multiplying,
        )


@dataclass(frozen=True)
class PerHeadLinear:
    """Multiplies (tokens, heads, inputs) as if each head were an expert that every token chose."""

    packed: PackedGroups

    def __call__(self, x: Tensor) -> Tensor:
        tokens, heads, _ = x.shape
        products = self.packed(x.flatten(0, 1), group_by_head(tokens, heads))
        return products.view(tokens, heads, self.packed.outputs)


def group_by_head(tokens: int, heads: int) -> Groups:
    pairs = torch.arange(tokens * heads).view(tokens, heads).T.flatten()
    return Groups(pairs, offsets=torch.arange(heads + 1) * tokens)


def _pack(matrices: Tensor, arena: Arena) -> Tensor:
    """Copy matrices into the arena, laid out as (groups, K blocks, panels, steps, BLOCK_N)."""
    groups, outputs, words = matrices.shape
    k_blocks = -(-words // BLOCK_K)
    steps = -(-words // k_blocks)
    panels = -(-outputs // BLOCK_N)
    matrices = _padded(matrices, columns=k_blocks * steps, rows=panels * BLOCK_N)
    interleaved = 2 if matrices.dtype == torch.bfloat16 else 1
    source = matrices.reshape(groups, panels, interleaved, BLOCK_N // interleaved, k_blocks, steps)
    source = source.permute(0, 4, 1, 5, 3, 2)
    return arena.take(source.shape, source.dtype).copy_(source).flatten(4)


def _narrowest(weight: Tensor) -> Tensor:
    """Return the weights in a 16-bit type that rounds none of them, or else in float32."""
    if weight.dtype in NARROW:
        return weight
    for dtype in NARROW:
        narrow = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        # In parts, so that a mismatch is found early and no second wide copy is made.
        parts = zip(weight.flatten(0, 1).split(1024), narrow.flatten(0, 1).split(1024), strict=True)
        if all(torch.equal(wide, own.copy_(wide).to(wide.dtype)) for wide, own in parts):
            return narrow
    return weight.float()


def _padded(matrix: Tensor, columns: int, rows: int = 0) -> Tensor:
    padding = (0, columns - matrix.shape[-1], 0, max(0, rows - matrix.shape[-2]))
    return F.pad(matrix, padding) if any(padding) else matrix
