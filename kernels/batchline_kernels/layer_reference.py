"""What the kernels around attention compute, in plain PyTorch, on any device and in float64 too."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline_kernels.reference import write_kv

# Odd, so each round permutes the 32-bit integers, and below 2^31, so they are valid int32.
MULTIPLIERS = (0x7FEB352D, 0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D)
TO_UNIFORM = (1 - 2**-24) / 2**31  # stays below 1 where 31 bits round up to 2^31 in float32


class Rotation(NamedTuple):
    """What is done to a layer's queries and keys: a norm if it has one, then the rotation."""

    cos: Tensor  # (tokens, 1, head size)
    sin: Tensor  # the same, with its first half negated
    norm_weight: Tensor | None = None  # (heads + KV heads, head size)
    eps: float = 0.0
    norm_values: bool = False  # they are normed too, in place and with no weight


def add_and_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to `residual` in place, and return the sum's RMS norm."""
    if update is not None:
        residual += update
    if weight.dtype == residual.dtype:
        return F.rms_norm(residual, [residual.shape[-1]], weight, eps)
    return add_and_norm(residual.to(weight.dtype), None, weight, eps).to(residual.dtype)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def gelu_and_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.gelu(gate, approximate="tanh").mul_(up)


def norm_values(v: Tensor, rotation: Rotation) -> None:
    if rotation.norm_values:
        v.copy_(F.rms_norm(v, [v.shape[-1]], eps=rotation.eps))


def norm_heads(qk: Tensor, rotation: Rotation) -> Tensor:
    if rotation.norm_weight is None:
        return qk
    return F.rms_norm(qk, [qk.shape[-1]], eps=rotation.eps).mul_(rotation.norm_weight)


def rotate(qk: Tensor, rotation: Rotation) -> Tensor:
    """Norm and rotate queries and keys, which are (tokens, heads + KV heads, head size)."""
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
    """Cache K and V of a (tokens, heads + 2 * KV heads, head size), and return rotated Q and K."""
    kv_heads = k_cache.shape[2]
    qk = rotate(qkv[:, :-kv_heads], rotation)
    norm_values(qkv[:, -kv_heads:], rotation)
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


class Groups(NamedTuple):
    """Pair p is token p // active, with its choice of expert number p % active."""

    pairs: Tensor  # every pair, in the order of their experts
    offsets: Tensor  # (experts + 1,): where each expert's begin in `pairs`; and then the total


def group_by_expert(chosen: Tensor, experts: int) -> Groups:
    """Sort the (tokens, active) choices by expert. All shapes are known, so nothing waits."""
    in_order, pairs = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(in_order, torch.arange(experts + 1, device=chosen.device))
    return Groups(pairs, offsets)


def grouped_matmul(x: Tensor, groups: Groups, weights: Tensor, biases: Tensor | None) -> Tensor:
    """Run each pair's row of `x` through its expert's matrix, and return (pairs, outputs).

    `x` has a row for each token, or one for each pair. `weights` is (experts, outputs, inputs).
    """
    pairs_per_row = len(groups.pairs) // len(x)
    out = x.new_empty(len(groups.pairs), weights.shape[1])
    for expert, (first, past) in enumerate(pairwise(groups.offsets.tolist())):
        pairs = groups.pairs[first:past]
        bias = None if biases is None else biases[expert]
        out[pairs] = F.linear(x[pairs // pairs_per_row], weights[expert], bias)
    return out


def each_expert_in_turn(
    linears: Sequence[Callable[[Tensor], Tensor]],
    outputs: int,
    x: Tensor,
    groups: Groups,
) -> Tensor:
    """Compute `grouped_matmul` on a CPU, with matrices that its backend has prepared."""
    rows = x[groups.pairs // (len(groups.pairs) // len(x))]
    extents = pairwise(groups.offsets.tolist())
    products = [
        linear(rows[first:past])
        for linear, (first, past) in zip(linears, extents, strict=True)
        if past > first
    ]
    return x.new_empty(len(rows), outputs).index_copy_(0, groups.pairs, torch.cat(products))


class Draws(NamedTuple):
    """Each tensor has an entry for each token to sample, and is contiguous int32 or float32."""

    rows: Tensor  # of the logits
    keys: Tensor  # (draws, 2): 64 random bits
    inverse_temperatures: Tensor
    best_logits: Tensor
    # A token takes part if its logit is above the floor, or at it with an id up to the last tie.
    floors: Tensor
    last_ties: Tensor


def gumbel_max(logits: Tensor, draws: Draws) -> Tensor:
    """Sample (draws,) int64 tokens: each is the largest of its row's logits plus Gumbel noise.

    Unlike with an inverse CDF, rounding in the logits seldom changes the token. The noise is a hash
    of the row's key and the token id, so there is no generator whose state a batch could disturb.
    The token means nothing where the row's best logit is not finite.
    """
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    log_noise = exponential_noise(random_bits(draws.keys, tokens)).log_()
    scores = logits.index_select(0, draws.rows).float()
    dropped = scores == draws.floors[:, None]
    dropped &= tokens > draws.last_ties[:, None]
    dropped |= scores < draws.floors[:, None]
    # The best goes first: at a low temperature a large score would round the noise away.
    scores -= draws.best_logits[:, None]
    scores *= draws.inverse_temperatures[:, None]
    scores -= log_noise
    return scores.masked_fill_(dropped, -torch.inf).max(-1).indices


def random_bits(keys: Tensor, tokens: Tensor) -> Tensor:
    """Hash each key with each token id, to (draws, tokens) int32. Products wrap around."""
    bits = tokens ^ keys[:, :1]
    _mix(bits, MULTIPLIERS[0])
    bits += keys[:, 1:]
    for multiplier in MULTIPLIERS[1:]:
        _mix(bits, multiplier)
    return bits


def exponential_noise(bits: Tensor) -> Tensor:
    """Overwrite `bits` with finite, positive exponential noise, whose negated log is Gumbel.

    The smallest values decide among 100,000 tokens, so they come from the uniforms near zero,
    where float32 keeps all the bits.
    """
    uniform = bits.bitwise_and_(0x7FFFFFFF).bitwise_or_(1).float()
    return uniform.mul_(-TO_UNIFORM).log1p_().neg_()


def _mix(bits: Tensor, multiplier: int) -> None:
    bits *= multiplier
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)  # PyTorch has no unsigned shift
