"""The GPU suite's tile stage: times candidate tiles, and writes the fastest to a tuning table."""

from functools import partial
from itertools import product
from typing import NamedTuple

import torch

import batchline_kernels
from batchline_kernels.gpu.target import current_target
from batchline_kernels.gpu.tiles import choose_tile
from batchline_kernels.gpu.tuning_table import TileKey, save_tuning_table
from batchline_kernels.options import KERNELS, Tile
from batchline_kernels.verification.cases import Case
from helpers.gpu_stage_file import Stage
from helpers.problems import problems
from helpers.spot_check import check

PREFILL_CANDIDATES = [
    Tile(rows, keys, warps=rows // 16, stages=stages)
    for rows, keys, stages in product((128, 64), (64, 128, 32), (3, 2))
]
DECODE_CANDIDATES = [
    Tile(16, keys, warps, stages) for keys, warps, stages in product((64, 128, 32), (4, 2), (3, 2))
]
# How many tiles to try at each head size, the default first. None is all of them.
TRIES = {128: None, 64: 5}
REHEARSED_TRIES = {128: 2}
WORTH_CHANGING = 0.98  # a smaller gain than this may be noise


class TileTrial(NamedTuple):
    kernel: str
    head_size: int
    tile: Tile


class Duration(NamedTuple):
    seconds: float


def tune_tiles(stage: Stage) -> None:
    tries = REHEARSED_TRIES if stage.rehearse else TRIES
    tuned: dict[TileKey, Tile] = {}
    for head_size, kernel in product(tries, KERNELS):
        problem = problems(kernel, stage.size)[0]
        case = problem.build(device=str(stage.device), dim=head_size, dtype=torch.bfloat16)
        key = TileKey(kernel, current_target(case.q).arch, head_size)
        if fastest := _fastest_tile(stage, case, key, tries[head_size]):
            tuned[key] = fastest
            save_tuning_table(stage.folder / "tuning_table.json", stage.device_name, tuned)


def _fastest_tile(stage: Stage, case: Case, key: TileKey, tries: int | None) -> Tile | None:
    """None if no tile ran."""
    default = choose_tile(key.kernel, key.arch, key.head_size, element_bytes=2)
    candidates = DECODE_CANDIDATES if key.kernel == "paged_decode" else PREFILL_CANDIDATES
    others = [tile for tile in candidates if tile != default]
    costs: dict[Tile, float] = {}
    for tile in [default, *others][:tries]:
        trial = TileTrial(key.kernel, key.head_size, tile)
        with stage.measuring(trial, required=tile == default) as keep:
            run = partial(case.run, batchline_kernels, tile=tile)
            check(case, run())
            seconds = stage.time(run)
            keep(Duration(seconds))
            costs[tile] = seconds * WORTH_CHANGING if tile == default else seconds
    return min(costs, key=lambda tile: costs[tile], default=None)
