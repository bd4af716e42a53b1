"""The microbenchmarks check what they time, and are held to their targets. No speed is asserted."""

from types import SimpleNamespace

import pytest
import torch

from baselines.registry import CPU_PEERS, prepare_baseline
from batchline.runtime.kv_cache import KvCache
from batchline_kernels import cpu
from harness.timing import Ceilings
from micro.fused import FUSED_CASES, FusedKernels, cpu_kernels, plain_kernels
from micro.problems import (
    SKEWED_BATCHES,
    Rank,
    Sharers,
    attention_problems,
    by_importance,
    spot_check,
)
from micro.results import MIXED, OURS, OURS_SEPARATELY, Entry, Measurement, Results, rates
from micro.table import CASCADES, TOY_SHAPE, Table
from support.kernel_checks import every_kernel, without_the_reference


@every_kernel
@pytest.mark.parametrize("name", [OURS, *CPU_PEERS])
def test_every_cpu_implementation_computes_the_same_attention(kernel, name):
    for problem in attention_problems(kernel, "toy"):
        case = problem.build()
        with without_the_reference():
            out = case.run(cpu) if name == OURS else prepare_baseline(name, case).output()
        spot_check(case, out)
        with pytest.raises(AssertionError, match="off by"):
            spot_check(case, torch.zeros_like(out))


@pytest.mark.parametrize("kernel", ["paged_decode", "write_kv"])
def test_another_backend_is_checked_on_the_kernels_that_it_has(kernel):
    table = Table("cpu")
    table.backends["idle"] = SimpleNamespace(**{kernel: lambda q, *_, **__: torch.zeros_like(q)})
    rows = [table.attention(problem, peers=()) for problem in by_importance("toy")[:3]]
    (row,) = [row for row in [*rows, table.cache_write(64, None)] if "idle" in row.implementations]
    assert row.kernel == kernel
    row.build()(OURS).check()
    with pytest.raises(AssertionError, match=r"off by|cache differs"):
        row.build()("idle").check()


def test_a_cascade_and_its_plain_decode_pass_and_count_shared_keys_once(monkeypatch):
    monkeypatch.setitem(CASCADES, "cpu", [Sharers(seqs=3, shared=32, own=5)])
    (row,) = Table("cpu").cascades()
    for call in map(row.build(), row.implementations):
        call.check()
        assert call.moved_bytes == 4 * 128 * (3 * 32 + 2 * 8 * (32 + 3 * 5))


def measured(name, ms, batchline_ms=None, kernel="paged_decode", problem="64x1024"):
    found = rates(flops=1, moved_bytes=1, seconds=ms / 1000, ceilings=Ceilings(1, 1, 1))
    return Measurement(Entry(kernel, problem, name), found, batchline_ms)


def targets(measurements, on_gpu):
    return Results(measurements).targets(on_gpu)


def with_values(findings):
    return [finding for finding in findings if finding.value is not None]


def test_the_decode_target_is_judged_against_the_better_baseline():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 9), measured("sdpa_per_sequence", 3)]
    speedup, *_ = targets(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


@pytest.mark.parametrize("problem", ["64x1024", "64x1024-bf16"])
@pytest.mark.parametrize(("share", "is_missed"), [(0.69, True), (0.71, False)])
def test_decode_must_reach_70_percent_of_the_read_bandwidth(problem, share, is_missed):
    (verdict,) = with_values(targets([measured(OURS, 1000 / share, problem=problem)], on_gpu=False))
    assert verdict.missed() == is_missed


def test_a_ratio_uses_our_time_from_the_turns_with_that_peer():
    measurements = [measured(OURS, 1), measured("sdpa_padded", 6, batchline_ms=2)]
    speedup, *_ = targets(measurements, on_gpu=False)
    assert speedup.value == 3
    assert speedup.missed()


def test_the_gpu_targets_that_were_measured_are_judged():
    measurements = [
        measured(OURS, 2, problem="64x8192"),
        measured(OURS, 1, problem="64x8192-block256"),
        measured(OURS, 4, kernel="ragged_prefill", problem="4x4096"),
        measured("sdpa_flash", 8, kernel="ragged_prefill", problem="4x4096"),
    ]
    verdicts = targets(measurements, on_gpu=True)
    assert [each.name for each in verdicts] == [each.name for each in targets([], on_gpu=True)]
    assert sum("not measured" in str(verdict) for verdict in verdicts) == 9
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
    verdicts = with_values(targets(measurements, on_gpu=True))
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
    planned.append(Entry("paged_decode", "ours failed", OURS))
    ratios = list(map(Results(measurements).over_best_peer, planned))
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


def checked(kernel, kernels):
    call = FUSED_CASES[kernel](kernels, TOY_SHAPE, "cpu")
    call.check()
    return call


def off_by_one(function):
    return lambda *arguments: function(*arguments) + 1


@pytest.mark.parametrize("kernels", [cpu_kernels, plain_kernels])
def test_cpu_fused_kernels_pass_and_move_the_minimum_bytes(kernels):
    floats_a_row = {
        "add_and_norm": 4 * 64 + 64 / 3,  # three rows share the weight
        "rotate_and_store": (6 + 2 + 5 + 2) * 64,  # projection, angles, result, cache
        "silu_and_multiply": 3 * 64,
        "gumbel_max": 100,
    }
    # 3 tokens choose 2 experts each, so between 2 and 6 of them are read.
    experts_read = (checked("grouped_matmul", kernels()).moved_bytes / 4 - 9 * 64) / (64 * 64)
    assert experts_read in range(2, 7)
    moved = {kernel: checked(kernel, kernels()).moved_bytes / (3 * 4) for kernel in floats_a_row}
    assert moved == pytest.approx(floats_a_row)


@pytest.mark.parametrize("kernel", FUSED_CASES)
def test_a_wrong_result_is_not_timed(kernel):
    plain = plain_kernels()
    wrong = FusedKernels(
        add_and_norm=off_by_one(plain.add_and_norm),
        writer=lambda cache, heads: off_by_one(plain.writer(cache, heads)),
        silu_and_multiply=off_by_one(plain.silu_and_multiply),
        gumbel_max=off_by_one(plain.gumbel_max),
        grouped_linear=lambda *weights: off_by_one(plain.grouped_linear(*weights)),
    )
    with pytest.raises(AssertionError, match=r"off by|tokens differ"):
        checked(kernel, wrong)


@pytest.mark.parametrize("kernel", ["add_and_norm", "rotate_and_store"])
def test_a_kernel_that_leaves_out_its_store_is_not_timed(kernel):
    plain = plain_kernels()
    lazy = plain._replace(
        add_and_norm=lambda residual, *rest: plain.add_and_norm(residual.clone(), *rest),
        writer=lambda cache, heads: plain.writer(KvCache(cache.k, cache.v.clone()), heads),
    )
    with pytest.raises(AssertionError, match="differs from the reference"):
        checked(kernel, lazy)
