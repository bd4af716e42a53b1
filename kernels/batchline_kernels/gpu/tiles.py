"""Tile shapes per GPU and head size."""

import os

from batchline_kernels.gpu.tuning_table import TUNING_VARIABLE, TileKey, load_tuning_table
from batchline_kernels.options import HEAD_SIZES, Tile

# 16-bit inputs: a Tile(rows, keys, warps, stages) for each of HEAD_SIZES. They are chosen on
# compiler evidence, not on GPU timings.
PREFILL_TILES = {
    "sm_80": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 32, 8, 2)),
    "sm_89": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 32, 8, 2)),
    "sm_90": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 3)),
    "sm_100": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 3)),
    "gfx942": (Tile(128, 64, 4, 1), Tile(128, 32, 4, 1), Tile(64, 32, 4, 1)),
}
DECODE_TILES = {
    "sm_80": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3)),
    "sm_89": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3)),
    "sm_90": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3)),
    "sm_100": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3)),
    "gfx942": (Tile(16, 64, 4, 1), Tile(16, 64, 4, 1), Tile(16, 32, 4, 1)),
}
# Exact float32 products do not use the matrix units, so one small tile serves every GPU.
FLOAT32_PREFILL_TILES = (Tile(64, 32, 8, 1), Tile(32, 32, 8, 1), Tile(16, 16, 8, 1))
FLOAT32_DECODE_TILES = (Tile(16, 64, 8, 1), Tile(16, 32, 8, 1), Tile(16, 16, 8, 1))


def choose_tile(kernel: str, arch: str, head_dim: int, element_bytes: int) -> Tile:
    """The tile for the smallest of HEAD_SIZES that holds `head_dim`. A tuning table comes first."""
    column = next(index for index, size in enumerate(HEAD_SIZES) if head_dim <= size)
    is_decode = kernel == "paged_decode"
    if element_bytes == 4:
        tiles = FLOAT32_DECODE_TILES if is_decode else FLOAT32_PREFILL_TILES
        return tiles[column]

    if path := os.environ.get(TUNING_VARIABLE):
        tuned = load_tuning_table(path).get(TileKey(kernel, arch, HEAD_SIZES[column]))
        if tuned is not None:
            return tuned

    table = DECODE_TILES if is_decode else PREFILL_TILES
    if arch not in table:  # it gets its vendor's tiles that need the least shared memory
        arch = "gfx942" if arch.startswith("gfx") else "sm_89"
    return table[arch][column]
