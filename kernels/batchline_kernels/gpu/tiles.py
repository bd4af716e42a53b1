"""The GPU that a launch is for, the inputs that it cannot take, and the tiles that suit it."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.driver import DriverBase

from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.gpu.tuning_table import TileKey, chosen_tuning_table
from batchline_kernels.options import HEAD_SIZES, HOPPER_PREFILL, Tile

# 16-bit inputs: a Tile(rows, keys, warps, stages) for each of HEAD_SIZES. They are chosen on
# compiler evidence, not on GPU timings.
PREFILL_TILES = {
    "sm_80": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 32, 8, 2), Tile(32, 32, 8, 2)),
    "sm_89": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 32, 8, 2), Tile(16, 16, 4, 2)),
    "sm_90": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 3), Tile(64, 16, 8, 3)),
    "sm_100": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 3), Tile(32, 32, 8, 2)),
    "gfx942": (Tile(128, 64, 4, 1), Tile(128, 32, 4, 1), Tile(64, 32, 4, 1), Tile(16, 16, 4, 1)),
}
# Twice the keys halve what is done once a pass, such as rescaling the sums. These take nearly
# every register, so they are only for a `lean` loop.
LEAN_PREFILL_TILES = {("sm_90", 128): Tile(128, 128, 8, 3)}
DECODE_TILES = {
    "sm_80": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 32, 8, 2)),
    "sm_89": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 16, 4, 2)),
    "sm_90": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 32, 8, 3)),
    "sm_100": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 3), Tile(16, 32, 8, 3)),
    "gfx942": (Tile(16, 64, 4, 1), Tile(16, 64, 4, 1), Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)),
}
# The rows are those of its prefill branch. Hopper's matrix instruction needs 64.
MIXED_TILES = {
    "sm_80": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
    "sm_89": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(16, 16, 4, 2)),
    "sm_90": (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(64, 16, 8, 3)),
    "sm_100": (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 8, 2)),
    "gfx942": (Tile(64, 64, 4, 1), Tile(64, 32, 4, 1), Tile(32, 32, 4, 1), Tile(16, 16, 4, 1)),
}
# For a latent cache of 512 + 64: a tile for a decode of up to 16 heads, and one for more rows.
LATENT_TILES = {
    "sm_80": (Tile(16, 32, 8, 3), Tile(32, 32, 8, 2)),
    "sm_89": (Tile(16, 32, 8, 2), Tile(16, 32, 8, 2)),
    "sm_90": (Tile(16, 64, 8, 3), Tile(64, 32, 8, 3)),
    "sm_100": (Tile(16, 64, 8, 3), Tile(32, 32, 8, 3)),
    "gfx942": (Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
# The Gluon kernel's. Its rows are two warpgroups of 64, and `warps` counts those of each.
HOPPER_TILES = {"sm_90": (Tile(128, 128, 4, 3), Tile(128, 128, 4, 3))}
TILES: dict[str, Mapping[str, tuple[Tile, ...]]] = {
    HOPPER_PREFILL: HOPPER_TILES,
    "ragged_prefill": PREFILL_TILES,
    "chunked_prefill": PREFILL_TILES,
    "paged_decode": DECODE_TILES,
    "mixed_attention": MIXED_TILES,
}
# Exact float32 products do not use the matrix units, so one small tile serves every GPU.
FLOAT32_PREFILL_TILES = (
    Tile(64, 32, 8, 1),
    Tile(32, 32, 8, 1),
    Tile(16, 16, 8, 1),
    Tile(16, 16, 8, 1),
)
FLOAT32_DECODE_TILES = (
    Tile(16, 64, 8, 1),
    Tile(16, 32, 8, 1),
    Tile(16, 16, 8, 1),
    Tile(16, 16, 8, 1),
)
# A chunk of a few tokens takes fewer rows than its kernel's tile has, with the same keys and warps.
SHORT_ROWS = 32
MIN_ROWS = 16  # that tl.dot takes
EDGE_N = 32  # much of a chunk's masked tile is hidden, and a narrow one wastes less
# Of the kernels around attention: 16 bytes a thread, twice, at 16 bits and four warps.
ROW_TILE_ELEMENTS = 2048
FIRST_SM_WITH_FP8 = 89


class Target(NamedTuple):
    arch: str
    sms: int

    def lacks_fp8(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) < FIRST_SM_WITH_FP8


def current_target(tensor: Tensor) -> Target:
    if triton.knobs.runtime.interpret:
        return Target("sm_90", sms=132)  # interpret what an H100 would run
    if tensor.device.type == "cpu" and not emulated_arch():
        raise ValueError(
            "q and the cache are on the CPU: set TRITON_INTERPRET=1 before importing triton to "
            "interpret the kernels or BATCHLINE_EMULATE=sm_90 to emulate them, or use "
            "batchline_kernels.reference"
        )
    with torch.cuda.device_of(tensor):
        return _describe_device(triton.runtime.driver.active, tensor.device.index)


@cache
def _describe_device(driver: DriverBase, index: int) -> Target:
    target = driver.get_current_target()
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    properties = driver.utils.get_device_properties(index)
    return Target(arch, sms=properties["multiprocessor_count"])


def check_supported(name: str, rows: Tensor, cache: Tensor, target: Target, head_size: int) -> None:
    if rows.dtype == torch.float64:
        raise ValueError(
            f"{name} must be float32, float16 or bfloat16; only the reference takes float64"
        )
    if head_size > HEAD_SIZES[-1]:
        raise ValueError(f"{name}'s head size must be at most {HEAD_SIZES[-1]}, got {head_size}")
    if cache.dtype == torch.float8_e4m3fn and target.lacks_fp8():
        raise ValueError(
            f"k_cache is FP8, which needs sm_89 or later; on this {target.arch} GPU use INT8"
        )


def padded_dim(dim: int) -> int:
    """Round up to a power of two, and to at least the 16 that tl.dot needs."""
    return max(16, 1 << (dim - 1).bit_length())


def short_rows(tile: Tile, head_dim: int) -> tuple[int, int]:
    """Return the rows of a short tile and of the shortest, which are equal if one has no room."""
    has_room = tile.rows > SHORT_ROWS and head_dim <= 128
    return SHORT_ROWS if has_room else MIN_ROWS, MIN_ROWS


def choose_tile(
    kernel: str, arch: str, head_dim: int, element_bytes: int, lean: bool = True
) -> Tile:
    """Return the tile for the next of HEAD_SIZES, from a tuning table if there is one."""
    column = next(index for index, size in enumerate(HEAD_SIZES) if head_dim <= size)
    is_decode = kernel == "paged_decode"
    if element_bytes == 4:
        tiles = FLOAT32_DECODE_TILES if is_decode else FLOAT32_PREFILL_TILES
        return tiles[column]

    if tuned := chosen_tuning_table().tiles.get(TileKey(kernel, arch, HEAD_SIZES[column])):
        return tuned

    table = TILES[kernel]
    if lean and table is PREFILL_TILES and (arch, HEAD_SIZES[column]) in LEAN_PREFILL_TILES:
        return LEAN_PREFILL_TILES[arch, HEAD_SIZES[column]]
    return table[_listed(arch)][column]


def choose_latent_tile(arch: str, rows: int, element_bytes: int) -> Tile:
    """Return the tile for a latent decode in which a sequence may have this many rows."""
    if element_bytes == 4:
        return FLOAT32_DECODE_TILES[-1]
    return LATENT_TILES[_listed(arch)][rows > MIN_ROWS]


def _listed(arch: str) -> str:
    """Give a GPU with no tiles those of its vendor that need the least shared memory."""
    if arch in PREFILL_TILES:
        return arch
    return "gfx942" if arch.startswith("gfx") else "sm_89"
