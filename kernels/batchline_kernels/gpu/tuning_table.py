"""Tuning tables: JSON files of the tiles that were fastest on one GPU, and how Gluon did there."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from batchline_kernels.options import HEAD_SIZES, HOPPER_PREFILL, KERNELS, Tile

TUNING_VARIABLE = "BATCHLINE_TUNING_TABLE"
FORMAT_VERSION = 1
TUNED_KERNELS = (*KERNELS, HOPPER_PREFILL)

Value = TypeVar("Value")


class TileKey(NamedTuple):
    kernel: str
    arch: str
    head_size: int


class HopperVerdict(NamedTuple):
    """What the GPU suite found of the Hopper prefill kernel."""

    right: bool
    speedup: float  # over the portable kernels


class TuningTable(NamedTuple):
    device: str  # as PyTorch names the GPU model
    tiles: Mapping[TileKey, Tile]
    hopper: HopperVerdict | None = None

    def favours_hopper(self, device: str) -> bool:
        verdict = self.hopper
        return device == self.device and bool(verdict and verdict.right and verdict.speedup > 1)


def save_tuning_table(path: Path, table: TuningTable) -> None:
    entries = [key._asdict() | {"tile": tile._asdict()} for key, tile in table.tiles.items()]
    content = {"format_version": FORMAT_VERSION, "device": table.device, "tiles": entries}
    if table.hopper:
        content["hopper"] = table.hopper._asdict()
    path.write_text(json.dumps(content, indent=1) + "\n")


def chosen_tuning_table() -> TuningTable:
    """Return the table that BATCHLINE_TUNING_TABLE names, or an empty one."""
    path = os.environ.get(TUNING_VARIABLE)
    return _load_once(path) if path else TuningTable(device="", tiles={})


def load_tuning_table(path: str | Path) -> TuningTable:
    try:
        table = json.loads(Path(path).read_bytes())
        version = _field(table, "format_version", int)
        if version != FORMAT_VERSION:
            raise ValueError(f"format_version {version} needs a newer Batchline")
        tiles = {_read_key(entry): _read_tile(entry) for entry in _field(table, "tiles", list)}
        for key, tile in tiles.items():
            if key.kernel == HOPPER_PREFILL and not is_hopper_tile(tile):
                raise ValueError(
                    f"{tile}: {HOPPER_PREFILL} takes 128 rows, 64 or 128 keys, 4 warps "
                    "and at least 2 stages"
                )
        if "hopper" not in table:
            return TuningTable(table.get("device", ""), tiles)
        verdict = HopperVerdict(
            right=_field(table["hopper"], "right", bool),
            speedup=_field(table["hopper"], "speedup", float),
        )
        return TuningTable(_field(table, "device", str), tiles, verdict)
    except (OSError, ValueError) as error:
        message = f"{TUNING_VARIABLE}={path} is not a usable tuning table: {error}"
        raise ValueError(message) from None


_load_once = cache(load_tuning_table)


def is_hopper_tile(tile: Tile) -> bool:
    return (tile.rows, tile.warps) == (128, 4) and tile.keys in (64, 128) and tile.stages > 1


def _read_key(entry: object) -> TileKey:
    key = TileKey(
        kernel=_field(entry, "kernel", str),
        arch=_field(entry, "arch", str),
        head_size=_field(entry, "head_size", int),
    )
    if key.kernel not in TUNED_KERNELS or key.head_size not in HEAD_SIZES:
        warnings.warn(
            f"no launch uses the tuning table's {key}: "
            f"the kernels are {TUNED_KERNELS} and the head sizes {HEAD_SIZES}",
            stacklevel=1,
        )
    return key


def _read_tile(entry: object) -> Tile:
    sizes = _field(entry, "tile", dict)
    if unknown := sizes.keys() - set(Tile._fields):
        raise ValueError(f"a tile has {Tile._fields}, but not {min(unknown)!r}")
    tile = Tile(
        rows=_field(sizes, "rows", int),
        keys=_field(sizes, "keys", int),
        warps=_field(sizes, "warps", int),
        stages=_field(sizes, "stages", int),
    )
    if not (_is_power_of_two(tile.rows, minimum=16) and _is_power_of_two(tile.keys, minimum=16)):
        raise ValueError(f"{tile}: rows and keys must be powers of two from 16")
    if not _is_power_of_two(tile.warps, minimum=1):
        raise ValueError(f"{tile}: warps must be a power of two")
    if tile.stages < 1:
        raise ValueError(f"{tile}: stages must be at least 1")
    return tile


def _field(record: object, name: str, kind: type[Value]) -> Value:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing from {record!r:.200}")
    value = record[name]
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON does not tell 128.0 from 128
    if kind is float and type(value) is int:
        value = float(value)
    if not isinstance(value, kind):
        raise ValueError(f"{name!r} must be of type {kind.__name__}, got {value!r:.200}")
    return value


def _is_power_of_two(size: int, minimum: int) -> bool:
    return size >= minimum and size.bit_count() == 1
