"""Gumbel-max sampling, as `layer_reference.gumbel_max` defines it, in one read of the logits.

Grid: draws by tiles of the vocabulary. Each program leaves its tile's best token.
Tile: TOKENS logits of one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.layer_reference import MULTIPLIERS, TO_UNIFORM, Draws

TILE_TOKENS = 2048


@triton.jit
def _mix(bits, MULTIPLIER: tl.constexpr):
    bits *= MULTIPLIER
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _exponential_noise(bits, TO_UNIFORM: tl.constexpr):
    uniform = ((bits & 0x7FFFFFFF) | 1).to(tl.float32) * TO_UNIFORM
    # Triton has no portable log1p. Either side is good to two parts in a million.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform))


@triton.jit
def gumbel_max_kernel(
    logits,  # (rows, vocab)
    draws,  # Draws
    tile_scores,  # (draws, tiles)
    tile_tokens,  # (draws, tiles)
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
    score -= tl.log(_exponential_noise(bits, TO_UNIFORM))
    score = tl.where(dropped, float("-inf"), score)

    best, index = tl.max(score, axis=0, return_indices=True)
    slot = draw * tl.num_programs(1) + tile
    tl.store(tile_scores + slot, best)
    tl.store(tile_tokens + slot, tile * TOKENS + index)


def gumbel_max(logits: Tensor, draws: Draws) -> Tensor:
    """Return the sampled tokens, (draws,) int64. It compiles once per dtype and vocabulary."""
    logits = logits.contiguous()
    vocab = logits.shape[1]
    grid = (len(draws.rows), triton.cdiv(vocab, TILE_TOKENS))
    tile_scores = logits.new_empty(grid, dtype=torch.float32)
    tile_tokens = logits.new_empty(grid, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        gumbel_max_kernel[grid](
            logits=logits,
            draws=draws,
            tile_scores=tile_scores,
            tile_tokens=tile_tokens,
            vocab=vocab,
            MULTIPLIERS=MULTIPLIERS,
            TO_UNIFORM=TO_UNIFORM,
            TOKENS=TILE_TOKENS,
            enable_fp_fusion=True,
        )
    return tile_tokens.gather(1, tile_scores.argmax(1, keepdim=True)).squeeze(1)
