"""Draws a token for each of some rows of logits. This is the contract, and the PyTorch reference.

Each token waits an exponential time, divided by its probability, and the first to arrive wins.
Unlike an inverse CDF, rounding in the logits seldom changes the winner. The times are a hash of
the row's key and the token id, so there is no generator whose state a batch could disturb.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Odd, so each round permutes the 32-bit integers, and below 2^31, so they are valid int32.
MULTIPLIERS = (0x7FEB352D, 0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D)
TO_UNIFORM = (1 - 2**-24) / 2**31  # stays below 1 where 31 bits round up to 2^31 in float32


class Draws(NamedTuple):
    """One entry for each draw. All are contiguous, and int32 or float32."""

    rows: Tensor  # of the logits
    keys: Tensor  # (draws, 2): 64 random bits
    inverse_temperatures: Tensor
    best_logits: Tensor
    # A token takes part if its logit is above the floor, or at it with an id up to the last tie.
    floors: Tensor
    last_ties: Tensor


def noise_race(logits: Tensor, draws: Draws) -> Tensor:
    """The winners, (draws,) int64. Meaningless for a row whose best logit is not finite."""
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    log_waits = waiting_times(random_bits(draws.keys, tokens)).log_()
    scores = logits.index_select(0, draws.rows).float()
    dropped = scores == draws.floors[:, None]
    dropped &= tokens > draws.last_ties[:, None]
    dropped |= scores < draws.floors[:, None]
    # The best goes first: at a low temperature a large score would round the noise away.
    scores -= draws.best_logits[:, None]
    scores *= draws.inverse_temperatures[:, None]
    scores -= log_waits
    return scores.masked_fill_(dropped, -torch.inf).max(-1).indices


def random_bits(keys: Tensor, tokens: Tensor) -> Tensor:
    """(draws, tokens) int32. Products wrap around."""
    bits = tokens ^ keys[:, :1]
    _mix(bits, MULTIPLIERS[0])
    bits += keys[:, 1:]
    for multiplier in MULTIPLIERS[1:]:
        _mix(bits, multiplier)
    return bits


def waiting_times(bits: Tensor) -> Tensor:
    """Exponential, finite and above zero. Overwrites `bits`.

    Short waits decide a race among 100,000 tokens, so they come from the uniforms near zero,
    where float32 keeps all the bits.
    """
    uniform = bits.bitwise_and_(0x7FFFFFFF).bitwise_or_(1).float()
    return uniform.mul_(-TO_UNIFORM).log1p_().neg_()


def _mix(bits: Tensor, multiplier: int) -> None:
    bits *= multiplier
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)  # PyTorch has no unsigned shift
