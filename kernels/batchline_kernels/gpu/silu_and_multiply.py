"""The MLP's gate: silu(gate) * up, from the two halves of one projection.

Grid: one flat axis of tiles.
Tile: ROWS rows by COLUMNS columns of the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.casts import narrow
from batchline_kernels.gpu.launch import padded_dim
from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS


@triton.jit(do_not_specialize=["num_rows"])
def silu_and_multiply_kernel(
    out,  # (num_rows, WIDTH)
    gate_up,  # (num_rows, 2 * WIDTH)
    num_rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < num_rows) & (column < WIDTH)

    gates = gate_up + row.to(tl.int64) * (2 * WIDTH) + column  # [ROWS, COLUMNS]
    gate = tl.load(gates, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=live, other=0.0).to(tl.float32)
    decay = tl.exp(-tl.abs(gate))  # cannot overflow
    sigmoid = tl.where(gate < 0, decay, 1.0) / (1 + decay)
    result = narrow(gate * sigmoid * up, out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * WIDTH + column, result, mask=live)


def silu_and_multiply(gate_up: Tensor, tile_elements: int = ROW_TILE_ELEMENTS) -> Tensor:
    """`gate_up` is contiguous (rows, 2 * width), with the gate first."""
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
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=True,
    )
    return out
