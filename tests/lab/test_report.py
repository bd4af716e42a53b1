import json
import shutil

import pytest

from batchline_lab.report import main
from batchline_lab.sweep import publish
from support.sweeps import ROOT, SIMULATED, column, sweep

RELEASED = ROOT / "tests/promises/release_42ae1b0/results"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(publish, "_draw_sweep", lambda *_: None)


def test_a_lost_table_comes_back_as_it_was(tmp_path):
    assert sweep(tmp_path, *SIMULATED, "workload.num_requests=4", "chunk_size=512,0,64,null") == 1
    before = {name: (tmp_path / name).read_bytes() for name in ("results.csv", "report.html")}
    for name in before:
        (tmp_path / name).unlink()
    assert main([str(tmp_path)]) == 0
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_points_that_a_release_resumed_across_commits_are_ranked_apart(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "results")
    path = folder / "points" / column(folder, "point")[0] / "point.json"
    record = json.loads(path.read_bytes())
    record["provenance"]["commit"] = "older"
    path.write_text(json.dumps(record))
    assert main([str(folder)]) == 0
    assert column(folder, "executor.commit")[:2] == ["older", ""]
    assert column(folder, "best")[:2] == ["True", "True"]


def test_a_wrong_or_damaged_folder_is_named_and_left_alone(tmp_path, capsys):
    assert main([str(tmp_path / "absent")]) == 2
    assert "not a sweep's output_dir" in capsys.readouterr().err
    assert not (tmp_path / "absent").exists()
    folder = shutil.copytree(RELEASED, tmp_path / "results")
    next(folder.glob("points/*/point.json")).write_text("{")
    assert main([str(folder)]) == 2
    assert "point.json is damaged" in capsys.readouterr().err
    assert (folder / "results.csv").read_bytes() == (RELEASED / "results.csv").read_bytes()
