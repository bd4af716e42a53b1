"""The rotary embedding that `flash_attn_with_kvcache` applies to queries and to appended keys."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from batchline_kernels.validation import expect


class Rotary(NamedTuple):
    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, rather than one element of each half

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """x is (batch, tokens, heads, dim), and `positions` is (batch, tokens) or (batch, 1).

        Elements past the last pair stay as they are. The result is rounded once, from float32.
        """
        pairs = self.cos.shape[1]
        cos = self.cos[positions][:, :, None].float()  # (batch, tokens, 1, pairs)
        sin = self.sin[positions][:, :, None].float()
        layout = "... (pair part)" if self.interleaved else "... (part pair)"
        head_start = x[..., : 2 * pairs].float()
        real, imaginary = rearrange(head_start, f"{layout} -> part ... pair", part=2)
        parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        rotated = rearrange(parts, f"part ... pair -> {layout}")
        return torch.cat([rotated.to(x.dtype), x[..., 2 * pairs :]], dim=-1)


def check_rotary(
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    q: Tensor,
    capacity: int,
) -> Rotary | None:
    """The tables, held to flash-attn's limits, or None if there are none."""
    if cos is None and sin is None:
        return None
    cos = expect("rotary_cos", cos, ("positions", "rotary size / 2"), (q.dtype,), q)
    sin = expect("rotary_sin", sin, cos.shape, (q.dtype,), q)
    positions, pairs = cos.shape
    rotary_size = 2 * pairs
    head_size = q.shape[-1]
    if rotary_size % 16 or rotary_size > head_size:
        raise ValueError(
            f"rotary_cos rotates {rotary_size} elements, "
            f"which must be a multiple of 16 and at most the head size, {head_size}"
        )
    if positions < capacity:
        raise ValueError(
            f"rotary_cos has {positions} positions, but a sequence's cache has {capacity} slots"
        )
    return Rotary(cos, sin, interleaved)
