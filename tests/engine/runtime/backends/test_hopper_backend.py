"""Choosing the Hopper backend. test_emulated_forms.py runs it."""

import pytest
import torch

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.backends import choose_backend
from batchline.spec.loading import load_spec
from batchline_kernels import hopper
from batchline_kernels.gpu.tuning_table import (
    TUNING_VARIABLE,
    HopperVerdict,
    TuningTable,
    save_tuning_table,
)
from support.kernel_checks import case_for, in_the_interpreter

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: H100)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


@pytest.mark.parametrize(
    ("device", "verdict", "chosen"),
    [
        (H100, HopperVerdict(right=True, speedup=1.2), "hopper"),
        (H100, HopperVerdict(right=True, speedup=0.99), "triton"),
        (H100, HopperVerdict(right=False, speedup=1.2), "triton"),
        (H100, None, "triton"),
        ("NVIDIA H200", HopperVerdict(right=True, speedup=1.2), "triton"),
    ],
)
def test_auto_follows_this_gpus_tuning_table(h100, device, verdict, chosen, tmp_path, monkeypatch):
    assert choose_backend(EngineConfig()).name == "triton"
    save_tuning_table(tmp_path / "table.json", TuningTable(device, {}, verdict))
    monkeypatch.setenv(TUNING_VARIABLE, str(tmp_path / "table.json"))
    # What worked under `auto` goes on working, on the portable kernels where need be.
    for settings in ({}, {"kv_dtype": "int8", "block_size": 24, "mixed_kernel": True}):
        assert choose_backend(EngineConfig(**settings)).name == chosen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float32"}, "float16 or bfloat16"),
        ({"kv_dtype": "int8"}, "kv_dtype=auto"),
        ({"block_size": 24}, "power of two"),
        ({"mixed_kernel": True}, "needs backend=triton"),
    ],
)
def test_by_name_it_refuses_settings_under_which_it_would_never_run(h100, settings, message):
    with pytest.raises(SettingError, match=message):
        choose_backend(EngineConfig(backend="hopper", **settings))


def test_it_refuses_a_model_with_another_head_size(h100, tiny_model):
    with pytest.raises(SettingError, match="head size of 64 or 128"):
        choose_backend(EngineConfig(backend="hopper")).check_model(load_spec(tiny_model))


@in_the_interpreter
def test_without_a_gpu_it_points_to_the_emulator():
    with pytest.raises(SettingError, match="BATCHLINE_EMULATE=sm_90"):
        choose_backend(EngineConfig(backend="hopper"))
    with pytest.raises(ValueError, match="BATCHLINE_EMULATE=sm_90"):
        case_for("triton", "ragged_prefill", [5]).run(hopper)
