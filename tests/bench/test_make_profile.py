import json
import shutil
import sys
from unittest.mock import patch

import pytest

import make_profile
from batchline.scheduling.plan import synthetic_span as span
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import Overhead, load_hardware
from batchline_lab.simulation.operators import Work
from support.sweeps import ROOT, SIMULATED, sweep, table

A100_SHEET = "--memory-gb 80 --bandwidth-gb-s 2039 --bf16-tflops 312 --link-gb-s 300"
CEILINGS = {"read_bytes_per_s": 3e12, "flops_per_s": 7e14, "memory_bytes": 8 * 10**10}


def make(path, flags):
    with patch.object(sys, "argv", ["make_profile.py", str(path), *flags.split()]):
        make_profile.main()
    return load_hardware(str(path))


def write_stage(path, rows, is_timing=True):
    content = {"format_version": 1, "device": "My GPU", "is_timing": is_timing, "rows": rows}
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("spans", [[span(1000, 1)] * 32, [span(0, 4096)]], ids=["decode", "prompt"])
def test_the_a100s_data_sheet_comes_near_its_timed_profile(tmp_path, spans):
    """The A100 is not among the GPUs that are scaled."""
    spec = load_spec("meta-llama/Llama-3.1-70B", prefer_built_in=True)
    scaled, timed = (
        CostModel(spec, gpu, Overhead(), tensor_parallel=4).step(spans).seconds
        for gpu in (make(tmp_path / "mine.json", A100_SHEET), load_hardware("a100"))
    )
    assert scaled == pytest.approx(timed, rel=0.15)


def test_a_sweep_takes_the_profile_and_says_that_it_is_unchecked(tmp_path):
    path = tmp_path / "new folder" / "mine.json"
    gpu = make(path, "--memory-gb 48 --bandwidth-gb-s 864 --bf16-tflops 362")
    assert not {"gemm_fp8", "all_reduce_2"} & gpu.operators.keys()
    assert sweep(tmp_path, *SIMULATED, f"hardware.path='{path}'", "workload.num_requests=2") == 0
    (row,) = table(tmp_path)
    assert row["device"] == "mine"
    assert "this card" in row["outside_validation"]
    assert float(row["expected_tpot_error"]) > 0


def test_the_suites_ceilings_and_attention_timings_are_met(tmp_path):
    ours = {"kernel": "paged_decode", "contestant": "batchline"}
    timed = {"ms": 2.0, "tflop_per_s": 4, "gb_per_s": 1000}
    peer = ours | timed | {"contestant": "flash_attn", "ms": 0.1}
    write_stage(tmp_path / "ceilings.json", [CEILINGS])
    write_stage(tmp_path / "microbenchmarks.json", [ours | timed, peer, ours | {"error": "no"}])
    gpu = make(tmp_path / "mine.json", f"--suite {tmp_path}")
    assert (gpu.name, gpu.memory_bytes, gpu.basis) == ("My GPU", 8 * 10**10, "gpu suite")
    assert gpu.operators["gemm"].per_byte == pytest.approx(1 / 3e12, rel=0.02)
    assert gpu.operators["gemm"].per_flop == pytest.approx(1 / 7e14, rel=0.02)
    decode_s = gpu.operators["decode_attention"].time(Work(bytes=2e9, flops=8e9))
    assert decode_s == pytest.approx(0.002, rel=0.01)


def test_a_released_rehearsal_needs_the_memory_and_is_labelled(tmp_path, capsys):
    shutil.copy(ROOT / "tests/promises/release_8417835/microbenchmarks.json", tmp_path)
    write_stage(tmp_path / "ceilings.json", [CEILINGS | {"memory_bytes": None}], is_timing=False)
    with pytest.raises(SystemExit):
        make(tmp_path / "mine.json", f"--suite {tmp_path}")
    assert "--memory-gb is needed" in capsys.readouterr().err
    assert "rehearsal" in make(tmp_path / "mine.json", f"--suite {tmp_path} --memory-gb 8").source


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory-gb 80 --bf16-tflops 312", "--bandwidth-gb-s is needed"),
        (A100_SHEET.replace("2039", "2.039"), "2.039 is not from 20"),
        (A100_SHEET.replace("312", "nan"), "nan is not from 1"),
        ("--suite nowhere", "ceilings.json is not as bench/gpu_suite.py writes it"),
    ],
)
def test_bad_figures_are_refused_and_nothing_is_written(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        make(tmp_path / "mine.json", flags)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "mine.json").exists()
