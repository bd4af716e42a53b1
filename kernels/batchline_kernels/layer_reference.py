"""What the fused kernels around attention compute, in plain PyTorch. Any device, also float64."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from batchline_kernels.reference import write_kv


class Rotation(NamedTuple):
    """What is done to a layer's queries and keys: a norm if it has one, then the rotation."""

    cos: Tensor  # (tokens, 1, head size)
    sin: Tensor  # the same, with its first half negated
    norm_weight: Tensor | None = None  # (heads + KV heads, head size)
    eps: float = 0.0


def add_and_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` in place, and returns the sum's RMS norm."""
    if update is not None:
        residual += update
    return F.rms_norm(residual, [residual.shape[-1]], weight, eps)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def norm_heads(qk: Tensor, rotation: Rotation) -> Tensor:
    if rotation.norm_weight is None:
        return qk
    return F.rms_norm(qk, [qk.shape[-1]], eps=rotation.eps) * rotation.norm_weight


def rotate(qk: Tensor, rotation: Rotation) -> Tensor:
    """qk: (tokens, heads + KV heads, head size)."""
    qk = norm_heads(qk, rotation)
    return (qk * rotation.cos).addcmul_(qk.roll(qk.shape[-1] // 2, -1), rotation.sin)


def rotate_and_store(
    qkv: Tensor,
    rotation: Rotation,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """The rotated queries and keys of a contiguous (tokens, heads + 2 * KV heads, head size)."""
    kv_heads = k_cache.shape[2]
    qk = rotate(qkv[:, :-kv_heads], rotation)
    write_kv(
        k=qk[:, -kv_heads:],
        v=qkv[:, -kv_heads:],
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return qk
