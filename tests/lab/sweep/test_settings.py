"""Which numbers the settings take, and when a sweep overlaps its steps by default."""

import math
from copy import deepcopy
from functools import reduce
from operator import getitem

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from batchline.checks import SettingError
from batchline_lab.simulation.hardware import load_hardware
from batchline_lab.sweep.settings import in_one_overlap_mode, parse_settings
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


def settings_in(section):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in settings_in(value))
        else:
            yield key


@pytest.fixture(scope="module")
def config():
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        composed = compose("config", ["executor=sim", "workload=multi_turn"])
    del composed.output_dir
    return OmegaConf.merge(OmegaConf.to_container(composed), {"study": "single"})


@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
def test_no_setting_takes_it(config, value):
    parse_settings(OmegaConf.to_container(config))
    taken = []
    plain = OmegaConf.to_container(config)
    for name in settings_in(plain):
        changed = deepcopy(plain)
        *groups, key = name.split(".")
        reduce(getitem, groups, changed)[key] = value
        try:
            parse_settings(changed)
        except SettingError:
            continue
        taken.append(name)
    assert taken == ["policy"] + ["workload.rate"] * (value == math.inf)  # a policy loads later
