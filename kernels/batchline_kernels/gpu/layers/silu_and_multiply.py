"""The MLP's gate: silu(gate) * up, or the same with GELU, from the two halves of one projection.

Grid: one flat axis of tiles.
Tile: BLOCK_M rows by BLOCK_N columns of the result.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS, padded_dim

GELU_SLOPE = tl.constexpr(2 * (2 / math.pi) ** 0.5)


@triton.jit(do_not_specialize=["num_rows"])
def silu_and_multiply_kernel(
    out,  # (num_rows, WIDTH)
    gate_up,  # (num_rows, 2 * WIDTH)
    num_rows,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GELU: tl.constexpr,
):
    ACROSS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row = tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live = (row < num_rows) & (column < WIDTH)

    gates = gate_up + row.to(tl.int64) * (2 * WIDTH) + column  # [BLOCK_M, BLOCK_N]
    gate = tl.load(gates, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=live, other=0.0).to(tl.float32)
    logit = gate
    if GELU:  # its tanh form, since (1 + tanh(x)) / 2 is sigmoid(2 * x)
        logit = GELU_SLOPE * gate * (1 + 0.044715 * gate * gate)
    decay = tl.exp(-tl.abs(logit))  # cannot overflow
    sigmoid = tl.where(gate < 0, decay, 1.0) / (1 + decay)
    result = (gate * sigmoid * up).to(out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * WIDTH + column, result, mask=live)


def silu_and_multiply(
    gate_up: Tensor, tile_elements: int = ROW_TILE_ELEMENTS, gelu: bool = False
) -> Tensor:
    """Return silu(gate) * up. `gate_up` is contiguous (rows, 2 * width), with the gate first."""
    num_rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    columns = min(padded_dim(width), tile_elements)
    rows = tile_elements // columns
    out = gate_up.new_empty((num_rows, width))
    programs = -(-num_rows // rows) * -(-width // columns)
    silu_and_multiply_kernel[(programs,)](
        out=out,
        gate_up=gate_up,
        num_rows=num_rows,
        WIDTH=width,
        BLOCK_M=rows,
        BLOCK_N=columns,
        GELU=gelu,
        enable_fp_fusion=True,
    )
    return out
