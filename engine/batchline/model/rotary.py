"""Rotary position angles."""

import math

import torch
from torch import Tensor

from batchline.spec.shape import ModelShape


class Rotary:
    def __init__(self, shape: ModelShape, device: torch.device) -> None:
        rope = shape.rope
        frequency = 1.0 / rope["rope_theta"] ** (
            torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
        )
        if rope["rope_type"] == "linear":
            frequency = frequency / rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Slow rotations are stretched by `factor`, fast ones kept, and those between blended.
            turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequency = kept * frequency + (1 - kept) * frequency / rope["factor"]
        self._frequency: Tensor = frequency.to(device)

    def angles(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, (tokens, 1, head size), shared by every layer of a step."""
        angle = positions[:, None, None] * self._frequency
        cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
