import json

import pytest

from batchline_kernels.gpu.tiles import choose_tile
from batchline_kernels.gpu.tuning_table import (
    TUNING_VARIABLE,
    TileKey,
    TuningTable,
    save_tuning_table,
)
from batchline_kernels.options import Tile

TILE = {"rows": 32, "keys": 32, "warps": 2, "stages": 2}


def table_with(**changes):
    entry = {"kernel": "paged_decode", "arch": "sm_90", "head_size": 64, "tile": TILE}
    return {"format_version": 1, "tiles": [entry | changes]}


def decode_tile():
    return choose_tile("paged_decode", "sm_90", head_dim=64, element_bytes=2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    path = tmp_path / "tiles.json"
    monkeypatch.setenv(TUNING_VARIABLE, str(path))
    return path


def test_a_tuning_table_replaces_only_its_own_entries(tmp_path, monkeypatch):
    before = choose_tile("ragged_prefill", "sm_90", 128, 2)
    tuned = Tile(rows=16, keys=128, warps=8, stages=2)
    path = tmp_path / "tiles.json"
    save_tuning_table(path, TuningTable("a GPU", {TileKey("paged_decode", "sm_90", 128): tuned}))
    monkeypatch.setenv(TUNING_VARIABLE, str(path))
    assert choose_tile("paged_decode", "sm_90", 96, 2) == tuned
    assert choose_tile("ragged_prefill", "sm_90", 128, 2) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("head_size", [64, 64.0])
def test_a_table_saved_by_another_program_is_read(path, encoding, head_size):
    path.write_text(json.dumps(table_with(head_size=head_size)), encoding)
    assert decode_tile() == Tile(**TILE)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (table_with() | {"format_version": 2}, "needs a newer Batchline"),
        ([], "'format_version' is missing"),
        ({"format_version": 1, "tiles": 3}, "'tiles' must be of type list"),
        ({"format_version": 1, "tiles": [{}]}, "'kernel' is missing"),
        (table_with(head_size="64"), "'head_size' must be of type int"),
        (table_with(tile=TILE | {"rows": 24}), "powers of two from 16"),
        (table_with(tile=TILE | {"keys": 8}), "powers of two from 16"),
        (table_with(tile=TILE | {"warps": 3}), "warps must be a power of two"),
        (table_with(tile=TILE | {"stages": 0}), "stages must be at least 1"),
        (table_with(tile=TILE | {"stages": 2.5}), "'stages' must be of type int"),
        (table_with(tile=TILE | {"depth": 2}), "but not 'depth'"),
        (table_with(kernel="hopper_prefill"), "takes 128 rows"),
        (table_with() | {"hopper": {"right": "no", "speedup": 2}}, "'right' must be of type bool"),
        (table_with() | {"hopper": {"right": True}}, "'speedup' is missing"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(path, table, message):
    path.write_text(json.dumps(table))
    with pytest.raises(ValueError, match=f"^{TUNING_VARIABLE}=.*{message}"):
        decode_tile()


def test_a_missing_table_is_refused(path):
    with pytest.raises(ValueError, match="No such file"):
        decode_tile()


@pytest.mark.parametrize("change", [{"kernel": "decode"}, {"head_size": 48}], ids=str)
def test_an_entry_that_no_launch_can_use_is_pointed_out(path, change):
    path.write_text(json.dumps(table_with(**change)))
    with pytest.warns(UserWarning, match="no launch uses"):
        assert decode_tile() != Tile(**TILE)
