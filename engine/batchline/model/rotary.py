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
            blend = spec.high_turns - spec.low_turns or 1e-9
            kept = ((turns - spec.low_turns) / blend).clamp(0, 1)
            frequency = kept * frequency + (1 - kept) * frequency / spec.factor
        elif spec.kind == "yarn":
            kept = _kept_by_yarn(spec, head_dim)
            frequency = kept * frequency + (1 - kept) * frequency / spec.factor
        self._frequency: Tensor = frequency.to(device)
        self._amplitude = spec.amplitude

    def angles(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        angle = positions[:, None, None] * self._frequency
        cos = angle.cos()
        sin = angle.sin()
        if self._amplitude != 1:
            cos *= self._amplitude
            sin *= self._amplitude
        return Angles(
            cos=torch.cat([cos, cos], -1).to(dtype),
            sin=torch.cat([-sin, sin], -1).to(dtype),
        )


def _kept_by_yarn(spec: RotarySpec, head_dim: int) -> Tensor:
    """As llama3, but the blend is linear in a pair's index, and not in its turns."""

    def pair_that_turns(turns: float) -> float:
        frequency = 2 * math.pi * turns / spec.original_context
        return -math.log(frequency, spec.theta) * head_dim / 2

    first = pair_that_turns(spec.high_turns)
    last = pair_that_turns(spec.low_turns)
    if spec.whole_pairs:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    stretched = (torch.arange(head_dim // 2) - first) / (last - first or 1e-3)
    return 1 - stretched.clamp(0, 1)
