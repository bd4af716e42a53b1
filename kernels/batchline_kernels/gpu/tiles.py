"""Tile shapes per GPU and head size, and the tuning tables that replace them."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

TUNING_VARIABLE = "BATCHLINE_TUNING_TABLE"
TUNING_FORMAT_VERSION = 1


class Tile(NamedTuple):
    rows: int  # (token, query head) pairs of one KV head
    keys: int
    warps: int
    stages: int  # depth of the K and V pipeline


HEAD_SIZES = (64, 128, 256)
# 16-bit inputs: a tile for each of HEAD_SIZES. Chosen on compiler evidence, not yet on GPU timings.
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
    column = next(index for index, size in enumerate(HEAD_SIZES) if head_dim <= size)
    decode = kernel == "paged_decode"
    if element_bytes == 4:
        return (FLOAT32_DECODE_TILES if decode else FLOAT32_PREFILL_TILES)[column]
    if path := os.environ.get(TUNING_VARIABLE):
        tuned = load_tuning_table(path).get((kernel, arch, HEAD_SIZES[column]))
        if tuned is not None:
            return tuned
    table = DECODE_TILES if decode else PREFILL_TILES
    # An unlisted card gets its vendor's tiles that need the least shared memory.
    return table.get(arch, table["gfx942" if arch.startswith("gfx") else "sm_89"])[column]


@cache
def load_tuning_table(path: str) -> Mapping[tuple[str, str, int], Tile]:
    """Tiles by (kernel, architecture, head size)."""
    try:
        table = json.loads(Path(path).read_bytes())
        if table["format_version"] != TUNING_FORMAT_VERSION:
            raise ValueError(f"format_version {table['format_version']} needs a newer Batchline")
        tiles = {
            (row["kernel"], row["arch"], row["head_size"]): Tile(**row["tile"])
            for row in table["tiles"]
        }
        for tile in tiles.values():
            if min(tile) < 1 or min(tile[:2]) < 16 or any(size & (size - 1) for size in tile[:3]):
                raise ValueError(
                    f"{tile}: rows and keys must be powers of two from 16, and warps from 1"
                )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{TUNING_VARIABLE}={path} is not a usable tuning table: {error!r}"
        ) from None
    return tiles


def save_tuning_table(path: Path, device: str, tiles: Mapping[tuple[str, str, int], Tile]) -> None:
    rows = [
        {"kernel": kernel, "arch": arch, "head_size": head_size, "tile": tile._asdict()}
        for (kernel, arch, head_size), tile in tiles.items()
    ]
    table = {"format_version": TUNING_FORMAT_VERSION, "device": device, "tiles": rows}
    path.write_text(json.dumps(table, indent=1) + "\n")
