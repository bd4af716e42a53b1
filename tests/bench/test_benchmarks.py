"""The benchmarks' own logic. No test here asserts a speed."""

import json
import os
import subprocess
import sys

import pytest
import torch

from batchline_kernels.gpu.tuning_table import load_tuning_table
from gpu_suite import SOURCES, run_stage
from helpers.contestants import CPU_PEERS, prepare
from helpers.measurements import OURS, Entry, Measurement, rates
from helpers.microbench import Ceilings
from helpers.problems import problems
from helpers.spot_check import check
from helpers.targets import judge
from support.kernel_checks import every_kernel, without_the_reference
from support.sweeps import ROOT

RELEASED_MICROBENCHMARKS = ROOT / "tests/promises/release_8417835/microbenchmarks.json"


@every_kernel
@pytest.mark.parametrize("name", [OURS, *CPU_PEERS])
def test_every_cpu_contestant_computes_the_same_attention(kernel, name):
    for problem in problems(kernel, "toy"):
        case = problem.build(device="cpu")
        with without_the_reference():
            out = prepare(name, case).output()
        check(case, out)
        with pytest.raises(AssertionError, match="off by"):
            check(case, torch.zeros_like(out))


def measured(contestant, ms, batchline_ms=None, kernel="paged_decode", problem="64x1024"):
    found = rates(flops=1, moved_bytes=1, seconds=ms / 1000, ceilings=Ceilings(1, 1, 1))
    return Measurement(Entry(kernel, problem, contestant), found, batchline_ms)


def test_the_decode_target_is_judged_against_the_better_baseline():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 9), measured("sdpa_per_sequence", 3)]
    speedup, _ = judge(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


def test_a_ratio_uses_our_time_from_the_turns_with_that_peer():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 6, batchline_ms=2)]
    speedup, _ = judge(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


def test_the_gpu_targets_that_were_measured_are_judged():
    measurements = [
        measured(OURS, 2, problem="64x8192"),
        measured(OURS, 1, problem="64x8192-block256"),
        measured(OURS, 4, kernel="ragged_prefill", problem="4x4096"),
        measured("sdpa_flash", 8, kernel="ragged_prefill", problem="4x4096"),
    ]
    missed = {verdict.name: verdict.missed() for verdict in judge(measurements, on_gpu=True)}
    assert missed == {
        "decode 64x8192, share of copy bandwidth": False,
        "prefill 4x4096 over flash SDPA": False,
        "prefill 4x4096, TFLOP/s": True,
        "paged_decode, block size 16 over 256": True,
    }


def layout(path):
    """The labels and keys of our own rows. Those of a peer depend on what is installed."""
    rows = json.loads(path.read_bytes())["rows"]
    return [(row["kernel"], row["problem"], list(row)) for row in rows if row["contestant"] == OURS]


def test_the_gpu_suite_rehearses(tmp_path):
    # Packages that a GPU machine may lack. Importing one from here fails.
    absent = tmp_path / "absent"
    absent.mkdir()
    for package in ("numba", "hydra", "omegaconf", "wandb"):
        (absent / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    script = f"""
import sys, gpu_suite
gpu_suite.SOURCES.append({str(absent)!r})
sys.exit(gpu_suite.main())
"""
    variables = {
        "PYTHONPATH": os.pathsep.join([*SOURCES, str(absent)]),
        "PYTEST_ADDOPTS": "-p no:hydra_pytest",  # pytest would load it from the installed Hydra
    }
    out = tmp_path / "out"
    result = subprocess.run(
        [sys.executable, "-c", script, "--rehearse", "--out", out],
        cwd=tmp_path,
        env=os.environ | variables,
    )
    assert result.returncode == 0, (out / "log.txt").read_text()
    assert len(list(out.iterdir())) <= 8
    assert len(load_tuning_table(str(out / "tuning_table.json"))) == 3
    assert layout(out / "microbenchmarks.json") == layout(RELEASED_MICROBENCHMARKS)
    engine = json.loads((out / "engine.json").read_text())
    assert not engine["is_timing"]
    assert [row["graphs"] for row in engine["rows"]] == [False, True]


def test_a_stage_that_fails_or_overruns_is_reported(tmp_path):
    assert run_stage("no_such_stage", tmp_path, rehearse=True, seconds=120) == "failed"
    assert run_stage("tests", tmp_path, rehearse=True, seconds=0.01) == "timed out"
