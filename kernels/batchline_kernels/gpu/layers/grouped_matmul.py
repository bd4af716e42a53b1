"""Every expert's matrix multiply in one launch. layer_reference.py says what it computes.

Grid: one flat axis. Neighbours share a tile of the outputs, and so mostly one expert's weights.
Tile: BLOCK_M pairs of one expert by BLOCK_N outputs. The offsets say which expert it is.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.tiles import padded_dim
from batchline_kernels.layer_reference import Groups


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int  # inputs a pass
    warps: int
    stages: int


# Chosen on compiler evidence, not on GPU timings. Each fits the shared memory of every target.
FEW_PAIRS_TILE = MatmulTile(rows=16, columns=64, depth=128, warps=4, stages=3)
MANY_PAIRS_TILE = MatmulTile(rows=64, columns=128, depth=64, warps=4, stages=3)
FLOAT32_TILE = MatmulTile(rows=16, columns=64, depth=32, warps=4, stages=2)


@triton.jit(do_not_specialize=["row_tiles"])
def grouped_matmul_kernel(
    out,  # (pairs, OUTPUTS)
    x,  # (pairs / PAIRS_PER_ROW, INPUTS)
    weights,  # (EXPERTS, OUTPUTS, INPUTS)
    biases,  # (EXPERTS, OUTPUTS), or None
    pairs,
    offsets,
    row_tiles,  # enough for any routing
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    tile = tl.program_id(0) % row_tiles
    expert, first, past = _find_rows(tile, offsets, EXPERTS, PADDED_EXPERTS, BLOCK_M)
    if first >= past:
        return
    index = first + tl.arange(0, BLOCK_M)
    is_pair = index < past
    pair = tl.load(pairs + index, mask=is_pair, other=0)  # [BLOCK_M]
    column = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    is_output = column < OUTPUTS
    weight_row = expert.to(tl.int64) * OUTPUTS + column  # [BLOCK_N]

    depth = tl.arange(0, BLOCK_K)
    x_tile = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + depth[None, :]  # [BLOCK_M, BLOCK_K]
    weight_tile = weights + (weight_row * INPUTS)[None, :] + depth[:, None]  # [BLOCK_K, BLOCK_N]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, INPUTS, BLOCK_K):
        x_is_live = is_pair[:, None]
        weight_is_live = is_output[None, :]
        if INPUTS % BLOCK_K:
            x_is_live &= depth[None, :] < INPUTS - done
            weight_is_live &= depth[:, None] < INPUTS - done
        x_values = tl.load(x_tile + done, mask=x_is_live, other=0.0)
        weight_values = tl.load(weight_tile + done, mask=weight_is_live, other=0.0)
        acc = tl.dot(x_values, weight_values, acc, input_precision="ieee")

    if biases is not None:
        acc += tl.load(biases + weight_row, mask=is_output, other=0.0).to(tl.float32)[None, :]
    results = out + (pair * OUTPUTS)[:, None] + column[None, :]
    is_result = is_pair[:, None] & is_output[None, :]
    tl.store(results, acc.to(out.dtype.element_ty), mask=is_result)


@triton.jit
def _find_rows(
    tile,
    offsets,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Return the tile's expert, and its range in `pairs`, which is empty for a surplus tile."""
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(offsets + experts, mask=experts < EXPERTS, other=0).to(tl.int32)
    ends = tl.load(offsets + experts + 1, mask=experts < EXPERTS, other=0).to(tl.int32)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)  # the tile's index among each expert's
    is_owner = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(is_owner, experts, 0))
    first = tl.sum(tl.where(is_owner, starts + within * BLOCK_M, 0))
    past = tl.sum(tl.where(is_owner, ends, 0))
    return expert, first, past


def grouped_matmul(x: Tensor, groups: Groups, weights: Tensor, biases: Tensor | None) -> Tensor:
    """Run each pair through its expert's matrix. Every tensor must be contiguous."""
    experts, outputs, inputs = weights.shape
    pairs = groups.pairs.shape[0]
    out = x.new_empty((pairs, outputs))
    tile = choose_matmul_tile(pairs / experts, x.element_size())
    row_tiles = pairs // tile.rows + min(experts, pairs)  # an expert wastes at most one
    grouped_matmul_kernel[(row_tiles * -(-outputs // tile.columns),)](
        out=out,
        x=x,
        weights=weights,
        biases=biases,
        pairs=groups.pairs,
        offsets=groups.offsets,
        row_tiles=row_tiles,
        EXPERTS=experts,
        PADDED_EXPERTS=padded_dim(experts),
        PAIRS_PER_ROW=pairs // max(1, x.shape[0]),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    return out


def choose_matmul_tile(pairs_per_expert: float, element_bytes: int) -> MatmulTile:
    if element_bytes == 4:
        return FLOAT32_TILE
    return FEW_PAIRS_TILE if pairs_per_expert <= FEW_PAIRS_TILE.rows else MANY_PAIRS_TILE
