"""Rotary position angles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.spec.layers import RotarySpec


class Angles(NamedTuple):
    cos: Tensor  # (tokens, 1, head size)
    sin: Tensor  # the same, with its first half negated


class Rotary:
    def __init__(self, spec: RotarySpec, head_dim: int, device: torch.device) -> None:
        exponent = torch.arange(0, head_dim, 2).float() / head_dim
        frequency = 1.0 / spec.theta**exponent
        if spec.kind == "linear":
            frequency = frequency / spec.factor
        elif spec.kind == "llama3":
            # Slow rotations are stretched by `factor`, fast ones kept, and those between blended.
            turns = spec.original_context * frequency / (2 * math.pi)
            kept = ((turns - spec.low_turns) / (spec.high_turns - spec.low_turns)).clamp(0, 1)
            frequency = kept * frequency + (1 - kept) * frequency / spec.factor
        self._frequency: Tensor = frequency.to(device)

    def angles(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        angle = positions[:, None, None] * self._frequency
        cos = angle.cos().to(dtype)
        sin = angle.sin().to(dtype)
        return Angles(cos=torch.cat([cos, cos], -1), sin=torch.cat([-sin, sin], -1))
