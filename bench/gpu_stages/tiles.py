"""The GPU suite's tile stage: times candidate tiles, and writes the fastest to a tuning table."""

from functools import partial
from importlib import import_module
from itertools import product, zip_longest
from typing import NamedTuple

import torch

from batchline_kernels.gpu.tiles import choose_tile, current_target
from batchline_kernels.gpu.tuning_table import TileKey
from batchline_kernels.options import HOPPER_PREFILL, KERNELS, Tile
from gpu_stages.stage import Stage
from micro.problems import attention_problems, spot_check

PREFILL_CANDIDATES = [
    Tile(rows, keys, warps=rows // 16, stages=stages)
    for rows, keys, stages in product((128, 64), (128, 64, 32), (3, 2))
]
DECODE_CANDIDATES = [
    Tile(16, keys, warps, stages) for keys, warps, stages in product((64, 128, 32), (4, 2), (3, 2))
]
HOPPER_CANDIDATES = [Tile(128, 128, warps=4, stages=2), Tile(128, 64, warps=4, stages=4)]
CANDIDATES = {"paged_decode": DECODE_CANDIDATES, HOPPER_PREFILL: HOPPER_CANDIDATES}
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


class TileSearch:
    """Tries tiles for one kernel at one head size, and remembers their times."""

    def __init__(self, stage: Stage, kernel: str, head_size: int) -> None:
        is_gluon = kernel == HOPPER_PREFILL
        problem = attention_problems("chunked_prefill" if is_gluon else kernel, stage.size)[0]
        self._kernels = import_module("batchline_kernels" + (".hopper" if is_gluon else ""))
        self._stage = stage
        self._case = problem.build(device=str(stage.device), dim=head_size, dtype=torch.bfloat16)
        self._costs: dict[Tile, float] = {}
        self.key = TileKey(kernel, current_target(self._case.q).arch, head_size)
        self._default = choose_tile(kernel, self.key.arch, head_size, element_bytes=2)

    def candidates(self) -> list[Tile]:
        listed = CANDIDATES.get(self.key.kernel, PREFILL_CANDIDATES)
        return [self._default, *(tile for tile in listed if tile != self._default)]

    def try_tile(self, tile: Tile) -> None:
        trial = TileTrial(self.key.kernel, self.key.head_size, tile)
        is_default = tile == self._default
        with self._stage.measuring(trial, required=is_default) as keep:
            run = partial(self._case.run, self._kernels, tile=tile)
            spot_check(self._case, run())
            seconds = self._stage.time(run)
            keep(Duration(seconds))
            self._costs[tile] = seconds * WORTH_CHANGING if is_default else seconds

    def fastest(self) -> Tile | None:
        """Return the fastest tile so far, or None if no tile has run."""
        return min(self._costs, key=lambda tile: self._costs[tile], default=None)


def tune_tiles(stage: Stage) -> None:
    """Tune the kernels in turns and save each trial, so a search cut short has tuned them all."""
    table = stage.tuning_table()
    tuned = dict(table.tiles)
    # Gluon has to have passed its checks, and the rehearsal's interpreter cannot run it.
    with_hopper = table.hopper and table.hopper.right and not stage.rehearse
    kernels = (*KERNELS, HOPPER_PREFILL) if with_hopper else KERNELS
    for head_size, tries in (REHEARSED_TRIES if stage.rehearse else TRIES).items():
        searches = [TileSearch(stage, kernel, head_size) for kernel in kernels]
        candidates = [search.candidates()[:tries] for search in searches]
        for tiles in zip_longest(*candidates):
            for search, tile in zip(searches, tiles, strict=True):
                if tile is not None:
                    search.try_tile(tile)
                if fastest := search.fastest():
                    tuned[search.key] = fastest
                    stage.save_tuning(table._replace(tiles=tuned))
