import json
import shutil

import pytest

from batchline_lab.compare import main
from support.sweeps import ROOT, SIMULATED, sweep, table

RELEASED = ROOT / "tests/promises/release_8417835/results"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps")
    # Points that were stored without intervals had no overlap.
    load = ("workload.num_requests=60", "workload.rate=10", "overlap=false")
    assert sweep(root / "h100", *SIMULATED, *load, "max_num_seqs=4,16") == 0
    assert sweep(root / "a100", *SIMULATED, *load, "max_num_seqs=8,4", "hardware=a100") == 0
    return root


def compare(first, second, tmp_path):
    assert main([str(first), str(second), "--csv", str(tmp_path / "changes.csv")]) == 0
    return table(tmp_path, "changes.csv")


def test_points_are_matched_by_their_settings_and_paired(folders, tmp_path, capsys):
    rows = {row["metric"]: row for row in compare(folders / "h100", folders / "a100", tmp_path)}
    assert {row["max_num_seqs"] for row in rows.values()} == {"4"}
    tpot = rows["median_tpot_ms"]
    assert (tpot["paired"], tpot["verdict"]) == ("True", "worse")
    assert 0 < float(tpot["difference_low"]) < float(tpot["difference"])
    printed = capsys.readouterr().out
    assert "Changed: hardware, from h100 to a100" in printed
    assert "Only in the first: max_num_seqs=16\nOnly in the second: max_num_seqs=8" in printed


def test_a_folder_stored_without_intervals_gets_the_same_from_its_records(folders, tmp_path):
    old = shutil.copytree(folders / "h100", tmp_path / "old")
    for path in old.glob("points/*/point.json"):
        record = json.loads(path.read_bytes())
        del record["batch_deviations"]
        path.write_text(json.dumps(record))

    def lows(first):
        return [float(row["difference_low"]) for row in compare(first, folders / "a100", tmp_path)]

    assert lows(old) == pytest.approx(lows(folders / "h100"), rel=0.02)


def test_a_released_folder_ties_with_itself(tmp_path):
    rows = compare(RELEASED, RELEASED, tmp_path)
    assert len({row["first_point"] for row in rows}) == len(list(RELEASED.glob("points/*")))
    assert {row["verdict"] for row in rows if row["metric"] == "p99_ttft_ms"} == {"tie"}
    assert {row["verdict"] for row in rows} == {"tie", "unknown"}


def test_a_wrong_or_damaged_folder_is_named(folders, tmp_path, capsys):
    assert main([str(tmp_path / "absent"), str(folders / "h100")]) == 2
    assert "absent is not a sweep's output_dir" in capsys.readouterr().err
    damaged = shutil.copytree(folders / "h100", tmp_path / "damaged")
    next(damaged.glob("points/*/point.json")).write_text("{")
    assert main([str(damaged), str(folders / "h100")]) == 2
    assert "point.json is damaged" in capsys.readouterr().err
