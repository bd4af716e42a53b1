"""The residual add and the RMS norm that follows it, in one pass over memory.

Grid: one axis of tiles.
Tile: BLOCK_M whole rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS, padded_dim


@triton.jit(do_not_specialize=["num_rows"])
def add_and_norm_kernel(
    out,  # (num_rows, WIDTH)
    residual,  # (num_rows, WIDTH)
    update,  # (num_rows, WIDTH), or None
    weight,  # (WIDTH,)
    num_rows,
    eps,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    DTYPE: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    live = (row < num_rows) & (column < WIDTH)
    offset = row.to(tl.int64) * WIDTH + column  # [BLOCK_M, PADDED_WIDTH]

    x = tl.load(residual + offset, mask=live, other=0.0)
    if update is not None:
        change = tl.load(update + offset, mask=live, other=0.0)
        x = (x.to(tl.float32) + change.to(tl.float32)).to(DTYPE)
        tl.store(residual + offset, x, mask=live)

    x = x.to(tl.float32)
    mean_square = tl.sum(x * x, axis=1) / WIDTH  # [BLOCK_M]
    gain = tl.load(weight + column, mask=column < WIDTH).to(tl.float32)
    normed = x * tl.rsqrt(mean_square + eps)[:, None] * gain
    tl.store(out + offset, normed.to(DTYPE), mask=live)


def add_and_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    tile_elements: int = ROW_TILE_ELEMENTS,
) -> Tensor:
    """Add `update` to `residual` in place, and return the sum's norm. All are contiguous."""
    num_rows, width = residual.shape
    padded_width = padded_dim(width)
    rows = max(1, tile_elements // padded_width)
    out = residual.new_empty((num_rows, width))
    add_and_norm_kernel[(-(-num_rows // rows),)](
        out=out,
        residual=residual,
        update=update,
        weight=weight,
        num_rows=num_rows,
        eps=eps,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        BLOCK_M=rows,
        num_warps=8 if padded_width >= 4096 else 4,
        enable_fp_fusion=True,
    )
    return out
