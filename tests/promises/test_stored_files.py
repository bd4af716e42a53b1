"""What users stored with a release opens whole, and its sweeps give the same figures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from batchline_lab import compare, report
from batchline_lab.simulation import hardware
from batchline_lab.sweep import publish
from support.sweeps import QUIET, column, sweep, table

RELEASE = Path(__file__).with_name("release_8417835")
COMMANDS = dict(enumerate((RELEASE / "sweeps.txt").read_text().splitlines(), start=1))
SIMULATED = [line for line, command in COMMANDS.items() if "executor=sim" in command]
DRAWN_RATE = 4  # its arrivals now have exactly the rate
CAPACITY = 7  # the release overstated it
UNCHANGED = [line for line in SIMULATED if line not in (DRAWN_RATE, CAPACITY)]
# These models' QKV projections are wider than their MLPs, and the release left no room for that.
CORRECTED = {8: [{"pool_blocks": "2645431"}, {"pool_blocks": "881798"}]}
CORRECTED[2] = [{"pool_blocks": "196295"}]  # nor for the logits that a rank gathers from the others
WINDOWED = 3  # the release kept the blocks behind a window


@pytest.fixture
def copy_of_release(tmp_path, monkeypatch):
    """With the release's built-in profiles, since today's are refitted."""
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(hardware, "PROFILES", folder / "profiles")
    return folder


def run(line, output_dir, *overrides):
    assert sweep(output_dir, "study=single", *QUIET, *COMMANDS[line].split(), *overrides) == 0


def assert_holds_the_released_table(folder, line, ignoring=(), corrections=()):
    """A later release may add columns."""
    released = table(RELEASE / "tables", f"{line}.csv")
    for released_row, correction in zip(released, corrections, strict=False):
        released_row.update(correction)
    for row, released_row in zip(table(folder), released, strict=True):
        columns = [name for name in released_row if name not in ignoring]
        assert {name: row[name] for name in columns} == {
            name: released_row[name] for name in columns
        }


@pytest.mark.parametrize("release", ["8417835", "42ae1b0"])
def test_a_released_folder_is_shown_whole_and_stays_as_it_was(release, tmp_path, monkeypatch):
    stored = Path(__file__).with_name(f"release_{release}")
    results = shutil.copytree(stored / "results", tmp_path / "results")
    monkeypatch.chdir(tmp_path)  # none of the files that its settings name are here
    if release == "8417835":  # its ten sweeps give large plots
        monkeypatch.setattr(publish, "_draw_sweep", lambda *_: None)
    assert report.main([str(results)]) == 0

    shown = {row["point"]: row for row in table(results)}
    released = [row for path in stored.glob("tables/*") for row in table(path.parent, path.name)]
    assert shown.keys() == {row["point"] for row in released}
    page = (results / "report.html").read_text()
    for row in released:
        assert row["point"] in page
        columns = row.keys() - {"error"}
        assert {name: shown[row["point"]][name] for name in columns} == {
            name: row[name] for name in columns
        }
    for path in stored.glob("results/points/*/*"):
        assert (tmp_path / path.relative_to(stored)).read_bytes() == path.read_bytes()
    if release == "42ae1b0":
        assert (results / "throughput_latency.png").read_bytes().startswith(b"\x89PNG")
        assert "PRIVATE" in (stored / "results/results.csv").read_text()
        assert "PRIVATE" not in page + (results / "results.csv").read_text()
        assert "workload.path=refused.csv, line 1" in page


@pytest.mark.parametrize("line", UNCHANGED)
def test_a_simulated_sweep_gives_the_released_figures(line, copy_of_release):
    fresh = copy_of_release / "fresh"
    overrides = ["free_behind_window=false"] if line == WINDOWED else []
    run(line, fresh, "overlap=false", *overrides)  # the release had no overlap
    ignoring = ["point"]
    assert_holds_the_released_table(fresh, line, ignoring, corrections=CORRECTED.get(line, ()))
    for row, released_row in zip(
        table(fresh), table(RELEASE / "tables", f"{line}.csv"), strict=True
    ):
        point = fresh / "points" / row["point"]
        released = RELEASE / "results/points" / released_row["point"]
        assert table(point, "requests.csv") == table(released, "requests.csv")
        for archive in ("steps.npz", "slots.npz"):
            columns = np.load(point / archive)
            for name, expected in np.load(released / archive).items():
                assert columns[name].dtype == expected.dtype
                np.testing.assert_allclose(columns[name], expected, rtol=1e-9, err_msg=name)


def test_released_points_are_kept_apart_from_new_ones(tmp_path, capsys):
    results = shutil.copytree(RELEASE / "results", tmp_path / "results")
    released = {path.name for path in results.glob("points/*")}
    run(1, results)
    assert "did not record its code" in capsys.readouterr().out
    new = column(results, "point")
    assert {path.name for path in results.glob("points/*")} == released | set(new)
    assert len(set(new) - released) == 3

    assert compare.main([str(results), str(results)]) == 0
    assert f"{len(released)} from other code" in capsys.readouterr().out


def test_a_released_tuning_table_gives_its_tiles(monkeypatch):
    from batchline_kernels.gpu.tiles import choose_tile

    path = RELEASE / "tuning_table.json"
    monkeypatch.setenv("BATCHLINE_TUNING_TABLE", str(path))
    entries = json.loads(path.read_bytes())["tiles"]
    assert len(entries) == 3
    for entry in entries:
        tile = choose_tile(entry["kernel"], entry["arch"], entry["head_size"], 2)
        assert {name: getattr(tile, name) for name in entry["tile"]} == entry["tile"]


def test_released_gpu_timings_reach_the_papers_figure(tmp_path, monkeypatch):
    import evidence_figures
    import study_tables

    tables = shutil.copytree(study_tables.TABLES, tmp_path / "tables")
    (tables / "gpu").mkdir(exist_ok=True)
    rehearsal = json.loads((RELEASE / "microbenchmarks.json").read_bytes())
    (tables / "gpu/microbenchmarks.json").write_text(json.dumps(rehearsal | {"is_timing": True}))
    monkeypatch.setattr(study_tables, "TABLES", tables)
    (panel,) = [
        axes
        for axes in evidence_figures.kernels().axes
        if "rehearsal" in axes.get_title("left") + axes.get_title()
    ]
    assert panel.patches or panel.collections or panel.lines
