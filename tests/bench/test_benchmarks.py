"""The benchmarks' own logic. No test here asserts a speed."""

import pytest
import torch

from helpers.contestants import prepare
from helpers.measurements import CPU_PEERS, MIXED, OURS, OURS_SEPARATELY, Entry, Measurement, rates
from helpers.microbench import Ceilings
from helpers.problems import SKEWED_BATCHES, Rank, by_importance, problems
from helpers.spot_check import check
from helpers.targets import compare, judge
from support.kernel_checks import every_kernel, without_the_reference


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


def with_values(findings):
    return [finding for finding in findings if finding.value is not None]


def test_the_decode_target_is_judged_against_the_better_baseline():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 9), measured("sdpa_per_sequence", 3)]
    speedup, *_ = judge(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


@pytest.mark.parametrize("problem", ["64x1024", "64x1024-bf16"])
@pytest.mark.parametrize(("share", "is_missed"), [(0.69, True), (0.71, False)])
def test_decode_must_reach_70_percent_of_the_read_bandwidth(problem, share, is_missed):
    (verdict,) = with_values(judge([measured(OURS, 1000 / share, problem=problem)], on_gpu=False))
    assert verdict.missed() == is_missed


def test_a_ratio_uses_our_time_from_the_turns_with_that_peer():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 6, batchline_ms=2)]
    speedup, *_ = judge(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


def test_the_gpu_targets_that_were_measured_are_judged():
    measurements = [
        measured(OURS, 2, problem="64x8192"),
        measured(OURS, 1, problem="64x8192-block256"),
        measured(OURS, 4, kernel="ragged_prefill", problem="4x4096"),
        measured("sdpa_flash", 8, kernel="ragged_prefill", problem="4x4096"),
    ]
    verdicts = judge(measurements, on_gpu=True)
    assert [each.name for each in verdicts] == [each.name for each in judge([], on_gpu=True)]
    assert sum("not measured" in str(verdict) for verdict in verdicts) == 6
    assert {verdict.name: verdict.missed() for verdict in with_values(verdicts)} == {
        "decode 64x8192, share of copy bandwidth": False,
        "prefill 4x4096 over flash SDPA": False,
        "prefill 4x4096, TFLOP/s": True,
        "paged_decode, block size 16 over 256": True,
    }


def test_every_skewed_batch_is_judged_against_flash_attn():
    measurements = []
    for problem in SKEWED_BATCHES:
        measurements += [measured(OURS, 2, problem=problem)]
        measurements += [measured("flash_attn", 1, problem=problem)]
    verdicts = with_values(judge(measurements, on_gpu=True))
    assert [(verdict.value, verdict.missed()) for verdict in verdicts] == [(0.5, True)] * 3


def test_we_are_compared_with_the_best_peer_and_one_launch_with_two():
    measurements = [
        measured(OURS, 2),
        measured("flash_attn", 5),
        measured("flashinfer", 1),
        measured(OURS, 2, problem="alone"),
        measured(OURS, 2, kernel=MIXED, problem="step"),
        measured(OURS_SEPARATELY, 3, kernel=MIXED, problem="step"),
        measured(OURS, 1, kernel="add_and_norm", problem="64"),
        measured("reference", 4, kernel="add_and_norm", problem="64"),
    ]
    planned = [each.entry for each in measurements if each.entry.contestant == OURS]
    measurements.append(measured("torch_varlen", 1, problem="ours failed"))
    ratios = list(compare(measurements, [*planned, Entry("paged_decode", "ours failed", OURS)]))
    assert {ratio.name: ratio.value for ratio in ratios} == {
        "paged_decode 64x1024 over flashinfer": 0.5,
        "paged_decode alone over a fair peer": None,
        "paged_decode ours failed over torch_varlen": None,
        "mixed_attention step over batchline_separate": 1.5,
        "add_and_norm 64 over reference": 4,
    }
    assert not any(ratio.missed() for ratio in ratios)


def test_the_gpu_suite_starts_with_the_problems_of_its_main_targets():
    listed = by_importance("gpu")
    assert [problem.name for problem in listed[:3]] == ["4x4096", "2048-over-8192", "64x8192"]
    assert set(SKEWED_BATCHES) <= {problem.name for problem in listed if problem.rank == Rank.HARD}
