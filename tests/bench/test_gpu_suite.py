"""The GPU suite, rehearsed on the CPU. No test here asserts a speed."""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest

import gpu_suite
from batchline_kernels.gpu.tuning_table import load_tuning_table
from batchline_kernels.options import Tile
from gpu_stages.hopper import hopper_rows, judge_hopper
from gpu_stages.microbenchmarks import give_turn, planned_entries
from gpu_stages.stage import Failure, Stage
from gpu_stages.tiles import TileSearch
from gpu_suite import SOURCES, STAGES, report_speeds, run_stage
from harness.timing import Ceilings
from micro.fused import FUSED_CASES
from micro.results import (
    HOPPER,
    MIXED,
    OURS,
    OURS_SEPARATELY,
    PLAIN,
    Entry,
    load_measurements,
    rates,
)
from support.commands import run_main
from support.sweeps import ROOT

RELEASED_MICROBENCHMARKS = ROOT / "tests/promises/release_8417835/microbenchmarks.json"
# A GPU machine may lack these, so importing one in the rehearsal fails.
ABSENT_PACKAGES = ("numba", "hydra", "omegaconf", "wandb", "pydantic", "fastapi", "xdist")
STAND_INS = [str(ROOT / "tests/support/peers"), str(ROOT / "tests")]


def rehearsed(folder, seconds=600):
    return Stage("microbenchmarks", folder, rehearse=True, deadline=time.time() + seconds)


def layout(path):
    """The labels and keys of our own rows. Those of a peer depend on what is installed."""
    rows = json.loads(path.read_bytes())["rows"]
    return {(row["kernel"], row["problem"], *row) for row in rows if row["contestant"] == OURS}


def test_the_gpu_suite_rehearses(tmp_path):
    absent = tmp_path / "absent"
    absent.mkdir()
    for package in ABSENT_PACKAGES:
        (absent / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    script = f"""
import sys, gpu_suite
gpu_suite.SOURCES.append({str(absent)!r})
sys.exit(gpu_suite.main())
"""
    variables = {"PYTHONPATH": os.pathsep.join([*SOURCES, str(absent)])}
    out = tmp_path / "out"
    result = subprocess.run(
        [sys.executable, "-c", script, "--rehearse", "--out", out],
        cwd=tmp_path,
        env=os.environ | variables,
    )
    assert result.returncode == 0, (out / "log.txt").read_text()
    assert len(list(out.iterdir())) <= 8
    table = load_tuning_table(out / "tuning_table.json")
    assert len(table.tiles) == 3
    assert table.hopper.right and not table.favours_hopper(table.device)  # nothing was timed
    assert layout(out / "microbenchmarks.json") >= layout(RELEASED_MICROBENCHMARKS)
    timed = [measurement.entry for measurement in load_measurements(out / "microbenchmarks.json")]
    assert {entry.contestant for entry in timed if entry.kernel == MIXED} == {OURS, OURS_SEPARATELY}
    assert {entry.contestant for entry in timed} >= {"sdpa_flash", "flex_attention", HOPPER}
    assert set(timed) >= {
        Entry(kernel, "toy", name) for kernel in FUSED_CASES for name in (OURS, PLAIN)
    }
    compared = {entry for entry in timed if entry.contestant == OURS and entry.kernel != "write_kv"}
    assert compared == set(planned_entries("toy"))
    assert "4 passed, 0 skipped, 0 failed, 0 unfinished" in (out / "log.txt").read_text()
    engine = json.loads((out / "engine.json").read_text())
    assert not engine["is_timing"]
    check, *ours = [row for row in engine["rows"] if row["engine"] == OURS]
    assert check["load"] == "check" and check["graph_steps"] and check["cascade_steps"]
    assert all(row.keys() >= {"shape", "graphs", "batch", "output_tokens_per_s"} for row in ours)
    modes = [(True, True), (True, False), (False, False)]
    assert [(row["graphs"], row["overlap"]) for row in ours] == modes * 3
    assert [0 < row["idle_share"] < 1 for row in ours if row["profiled"]] == [True] * 3
    assert [row["load"] for row in engine["rows"] if row["engine"] == "vllm"] == [
        "mixed",
        "uniform",
    ]


def test_a_stage_that_fails_or_overruns_is_reported_and_the_next_one_runs(tmp_path, monkeypatch):
    scripts = {"tests": "exit(1)", "ceilings": "pass", "tiles": "import time; time.sleep(600)"}
    monkeypatch.setattr(
        gpu_suite, "stage_command", lambda stage, *_: [sys.executable, "-c", scripts[stage]]
    )
    flags = ["--rehearse", "--out", tmp_path, "--stages", "ceilings", "tests"]
    assert run_main(gpu_suite, *flags) == 1
    stages = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert [(name, each["status"]) for name, each in stages.items()] == [
        ("tests", "failed"),
        ("ceilings", "ok"),
    ]
    assert run_stage("tiles", tmp_path, rehearse=True, seconds=0.01) == "timed out"


def test_the_stages_fit_in_ten_minutes():
    assert sum(STAGES.values()) < 600


@pytest.mark.parametrize("kernel", ["ragged_prefill", "chunked_prefill"])
def test_square_tiles_of_128_are_among_the_first_tried(tmp_path, kernel):
    search = TileSearch(rehearsed(tmp_path), kernel, head_size=128)
    assert Tile(rows=128, keys=128, warps=8, stages=3) in search.candidates()[:2]


def test_a_stage_cut_short_is_judged_on_what_it_saved(tmp_path, capsys):
    stage = rehearsed(tmp_path)
    ceilings = Ceilings(read_bytes_per_s=1, copy_bytes_per_s=1, flops_per_s=1)
    ours = Entry("paged_decode", "64x8192", OURS)
    stage.save(ours, rates(flops=1, moved_bytes=1, seconds=2, ceilings=ceilings))
    stage.save(ours._replace(contestant="flash_attn_3"), Failure("it crashed"))
    stage.save(ours._replace(contestant="flashinfer"), rates(1, 1, seconds=3, ceilings=ceilings))
    report_speeds(tmp_path)
    logged = (tmp_path / "log.txt").read_text().splitlines()
    lines = [" ".join(line.split()) for line in logged]
    assert "speed: paged_decode 256-heavy-tailed over a fair peer not measured" in lines
    assert "target: decode 256-heavy-tailed over flash-attn not measured at least 1" in lines
    speed, target = (line for line in lines if "not measured" not in line)
    assert speed == "speed: paged_decode 64x8192 over flashinfer 1.5"
    assert target == "target: decode 64x8192, share of copy bandwidth 0.5 at least 0.9 MISSED"
    assert "MISSED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("seconds", "fault", "favoured"),
    [(1, None, True), (3, None, False), (1, "wrong", False), (1, "unreached", False)],
)
def test_hopper_is_favoured_only_if_right_and_faster(tmp_path, seconds, fault, favoured):
    stage = rehearsed(tmp_path)
    stage.rehearse = False  # so that its rows count as timings
    ceilings = Ceilings(read_bytes_per_s=1, copy_bytes_per_s=1, flops_per_s=1)
    first, *others = (row.entry(HOPPER) for row in hopper_rows(stage))
    for entry in others:
        stage.save(entry, rates(1, 1, seconds, ceilings))
        stage.save(entry._replace(contestant=OURS), rates(1, 1, seconds=2, ceilings=ceilings))
    if fault != "unreached":
        stage.save(first, Failure(fault) if fault else rates(1, 1, 1, ceilings))
    stage.save_tuning(stage.tuning_table()._replace(hopper=judge_hopper(stage)))
    assert stage.tuning_table().hopper.speedup == pytest.approx(2 / seconds)
    assert stage.tuning_table().favours_hopper(stage.device_name) == favoured
    assert not stage.tuning_table().favours_hopper("another GPU")


def test_a_peer_that_overruns_costs_only_its_turn(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS[0])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*SOURCES, *STAND_INS]))
    stage = rehearsed(tmp_path, seconds=0.1)
    give_turn(stage, "flashinfer")
    assert [row["error"].partition(":")[0] for row in stage.rows()] == ["TimeoutExpired"] * 7
    assert not stage.failed


@pytest.mark.slow
def test_installed_peers_are_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_suite.SOURCES", [*SOURCES, *STAND_INS])
    for stage in ("compile_flashinfer", "microbenchmarks"):
        status = run_stage(stage, tmp_path, rehearse=True, seconds=600)
        assert status == "ok", (tmp_path / "log.txt").read_text()
    measurements = load_measurements(tmp_path / "microbenchmarks.json")
    timed = Counter(measurement.entry.contestant for measurement in measurements)
    assert [timed[name] for name in ("flash_attn_3", "flash_attn", "flashinfer")] == [6, 6, 6]
