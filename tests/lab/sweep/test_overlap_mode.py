"""A simulation overlaps steps by default, unless that would compare unlike engines."""

import pytest

from batchline_lab.simulation.hardware import load_hardware
from batchline_lab.sweep.settings import in_one_overlap_mode
from support.sweeps import ROOT, SIMULATED, sweep, table

SMALL = (*SIMULATED, "workload=fixed", "workload.num_requests=4", "workload.output_len=8")


def test_the_default_is_overlap_and_states_the_error_of_overlap(tmp_path):
    assert sweep(tmp_path, *SMALL, "overlap=null,true,false", "engine_profile=vllm,sglang") == 0
    rows = table(tmp_path)
    for default, on, off in (rows[::2], rows[1::2]):
        assert default["mean_tpot_ms"] == on["mean_tpot_ms"] != off["mean_tpot_ms"]
        assert float(default["expected_tpot_error"]) < 0.1 < 0.2 < float(off["expected_tpot_error"])
        assert default["expected_ttft_error"] and not off["expected_ttft_error"]


def test_a_sweep_of_speculation_has_a_baseline_without_overlap(tmp_path):
    assert sweep(tmp_path / "a", *SMALL, "speculation=none,ngram", "acceptance_rate=0.5") == 0
    assert sweep(tmp_path / "b", *SMALL, "overlap=false") == 0
    baseline, _ = table(tmp_path / "a")
    (serial,) = table(tmp_path / "b")
    for column in ("mean_tpot_ms", "expected_tpot_error"):
        assert baseline[column] == serial[column]


@pytest.mark.parametrize(
    ("asked", "varies", "runs"), [(None, True, False), (True, True, True), (None, False, None)]
)
def test_a_real_baseline_follows_speculation_unless_told(asked, varies, runs):
    config = {"overlap": asked, "speculation": "none", "acceptance_rate": None}
    assert in_one_overlap_mode(config, speculation_varies=varies)["overlap"] is runs


@pytest.mark.parametrize("kind", ["format 1", "engine steps"])
def test_overheads_that_were_fitted_without_overlap_are_not_hidden_by_default(tmp_path, kind):
    profile = ROOT / "tests/promises/release_8417835/profiles/h100.json"
    if kind == "engine steps":
        profile = tmp_path / "here.json"
        load_hardware("h100").model_copy(update={"basis": kind}).save(profile)
    assert sweep(tmp_path / "out", *SMALL, f"hardware.path={profile}", "overlap=null,false") == 0
    default, off = table(tmp_path / "out")
    assert default["mean_tpot_ms"] == off["mean_tpot_ms"]
