"""The noise race of `batchline_kernels.noise_race`, in one read of the logits.

Grid: draws by tiles of the vocabulary. Each program leaves its tile's winner.
Tile: TOKENS logits of one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.noise_race import MULTIPLIERS, TO_UNIFORM, Draws

RACE_TOKENS = 2048


@triton.jit
def _mix(bits, MULTIPLIER: tl.constexpr):
    bits *= MULTIPLIER
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _waiting_times(bits, TO_UNIFORM: tl.constexpr):
    uniform = ((bits & 0x7FFFFFFF) | 1).to(tl.float32) * TO_UNIFORM
    # Triton has no portable log1p. Either side is good to two parts in a million.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform))


@triton.jit
def noise_race_kernel(
    logits,  # (rows, vocab)
    draws,  # Draws
    tile_scores,  # (draws, tiles)
    tile_winners,  # (draws, tiles)
    vocab,
    MULTIPLIERS: tl.constexpr,
    TO_UNIFORM: tl.constexpr,
    TOKENS: tl.constexpr,
):
    draw = tl.program_id(0)
    tile = tl.program_id(1)
    token = tile * TOKENS + tl.arange(0, TOKENS)  # [TOKENS]

    bits = _mix(token ^ tl.load(draws.keys + 2 * draw), MULTIPLIERS[0])
    bits += tl.load(draws.keys + 2 * draw + 1)
    bits = _mix(bits, MULTIPLIERS[1])
    bits = _mix(bits, MULTIPLIERS[2])
    bits = _mix(bits, MULTIPLIERS[3])

    row = logits + tl.load(draws.rows + draw).to(tl.int64) * vocab
    logit = tl.load(row + token, mask=token < vocab, other=float("-inf")).to(tl.float32)
    floor = tl.load(draws.floors + draw)
    dropped = (logit < floor) | ((logit == floor) & (token > tl.load(draws.last_ties + draw)))
    score = logit - tl.load(draws.best_logits + draw)
    score *= tl.load(draws.inverse_temperatures + draw)
    score -= tl.log(_waiting_times(bits, TO_UNIFORM))
    score = tl.where(dropped, float("-inf"), score)

    best, place = tl.max(score, axis=0, return_indices=True)
    slot = draw * tl.num_programs(1) + tile
    tl.store(tile_scores + slot, best)
    tl.store(tile_winners + slot, tile * TOKENS + place)


def noise_race(logits: Tensor, draws: Draws) -> Tensor:
    """The winners, (draws,) int64. Compiles once for a dtype and a vocabulary."""
    logits = logits.contiguous()
    vocab = logits.shape[1]
    grid = (len(draws.rows), triton.cdiv(vocab, RACE_TOKENS))
    tile_scores = logits.new_empty(grid, dtype=torch.float32)
    tile_winners = logits.new_empty(grid, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        noise_race_kernel[grid](
            logits=logits,
            draws=draws,
            tile_scores=tile_scores,
            tile_winners=tile_winners,
            vocab=vocab,
            MULTIPLIERS=MULTIPLIERS,
            TO_UNIFORM=TO_UNIFORM,
            TOKENS=RACE_TOKENS,
            enable_fp_fusion=True,
        )
    return tile_winners.gather(1, tile_scores.argmax(1, keepdim=True)).squeeze(1)
