"""The decoder's operations, other than attention, in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


class Operations:
    def begin_step(self) -> None:
        """Called once per forward pass, on the thread that runs it."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, [x.shape[-1]], weight, eps)

    def rotate(self, x: Tensor, heads: int, cos: Tensor, sin: Tensor) -> Tensor:
        """The first `heads` heads of x, rotated. It may overwrite them."""
        x = x[:, :heads]
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)
