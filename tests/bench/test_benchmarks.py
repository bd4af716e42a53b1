"""The benchmarks' own logic. No test here asserts a speed."""

import json
import subprocess
import sys

import pytest
import torch

from batchline_kernels.gpu.tiles import load_tuning_table
from batchline_kernels.verification.cases import KERNELS
from helpers.contestants import CPU_PEERS, prepare
from helpers.microbench import check
from helpers.problems import problems
from helpers.targets import judge
from support.sweeps import ROOT


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["batchline", *CPU_PEERS])
def test_every_cpu_contestant_computes_the_same_attention(kernel, name):
    for problem in problems(kernel, "toy"):
        case = problem.build(device="cpu")
        contestant = prepare(name, case)
        out = contestant.packed(contestant.run())
        check(case, out)
        with pytest.raises(AssertionError, match="off by"):
            check(case, torch.zeros_like(out))


def test_the_decode_target_is_judged_against_the_better_baseline():
    times = {"batchline": 1.0, "sdpa_padded": 9.0, "sdpa_per_sequence": 3.0}
    (verdict,) = judge(
        [
            {"kernel": "paged_decode", "problem": "64x1024", "contestant": n, "ms": ms}
            for n, ms in times.items()
        ],
        False,
    )
    assert verdict.value == 3 and verdict.missed()


def test_a_ratio_uses_our_time_from_the_turns_with_that_peer():
    shape = {"kernel": "paged_decode", "problem": "64x1024"}
    ours = shape | {"contestant": "batchline", "ms": 1.0}
    (verdict,) = judge(
        [ours, shape | {"contestant": "sdpa_padded", "ms": 6.0, "batchline_ms": 2.0}], False
    )
    assert verdict.value == 3 and verdict.missed()


def test_the_gpu_suite_rehearses(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "bench/gpu_suite.py", "--rehearse", "--out", tmp_path], cwd=tmp_path
    )
    assert result.returncode == 0, (tmp_path / "log.txt").read_text()
    assert (
        len(list(tmp_path.iterdir())) <= 8
        and len(load_tuning_table(str(tmp_path / "tuning_table.json"))) == 3
    )
    engine = json.loads((tmp_path / "engine.json").read_text())
    assert not engine["is_timing"] and [row["graphs"] for row in engine["rows"]] == [False, True]


def test_a_stage_that_fails_or_overruns_is_reported(tmp_path):
    from gpu_suite import run_stage

    assert run_stage("no_such_stage", tmp_path, True, 120) == "failed"
    assert run_stage("tests", tmp_path, True, 0.01) == "timed out"
