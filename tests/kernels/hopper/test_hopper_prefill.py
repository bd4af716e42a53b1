"""The Gluon kernel, on a Hopper GPU or from its PTX, where the emulator also looks for races."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels import hopper
from batchline_kernels.gpu.interpreter import launched_kernels
from batchline_kernels.hopper.prefill import prepare_chunked_prefill
from batchline_kernels.options import Tile
from batchline_kernels.verification.cases import make_case, make_parents, shape_only_case
from batchline_kernels.verification.emulator.driver import counted_launches
from batchline_kernels.verification.known_faults import PREFILLS, freed_block_faults, known_faults
from batchline_kernels.verification.offline import compiled_forms
from batchline_kernels.verification.problems import any_problem
from batchline_kernels.verification.scenarios import check_problem
from batchline_kernels.verification.tolerance import assert_matches
from support.kernel_checks import DEVICE, on_hopper

pytestmark = on_hopper
SHAPE = {"heads": 4, "kv_heads": 1, "dim": 128, "dtype": torch.bfloat16}
TILE = Tile(rows=128, keys=128, warps=4, stages=3)  # naming it keeps short chunks on this kernel
LEFT_TO_PORTABLE = ("softcap", "alibi_slopes", "kv_dtype", "parents")
CASES = int(os.environ.get("BATCHLINE_CASES", "12"))


class Hopper:
    """A subject of the package's checks, which fails if a call goes to the portable kernels."""

    device = DEVICE

    def run(self, case, **options):
        with launched_kernels() as launched:
            result = case.call(hopper, **{"tile": TILE} | case.options | options)
        assert "hopper_prefill_kernel" in launched or 0 in (case.q.numel(), case.k.numel())
        return result[0] if case.options.get("return_lse") and not options else result

    def verify(self, case):
        out, lse = self.run(case, return_lse=True)
        assert_matches(case, out, lse)
        return out

    def verify_variant(self, case, variant):
        assert torch.equal(self.run(variant, return_lse=True)[0], self.verify(case))


def verify(kernel, kv_lens, q_lens=None, **options):
    Hopper().verify(make_case(kernel, kv_lens, q_lens, device=DEVICE, **SHAPE | options))


def suited(problem):
    """Move a problem to the nearest one that the Gluon kernel takes."""
    given = {name: each for name, each in problem.settings.items() if name not in LEFT_TO_PORTABLE}
    given["dim"] = 128 if given.get("dim", 32) > 64 else 64
    given["dtype"] = given.get("dtype", "float32").replace("float32", "bfloat16")
    if "block_size" in given:
        given["block_size"] = 1 << (given["block_size"] - 1).bit_length()
    return problem.with_settings(given)


FAULTS = [
    pytest.param(suited(problem), id=f"{problem.kernel}: {name}")
    for name, problem in (*known_faults(), *freed_block_faults())
    if problem.kernel in PREFILLS and not problem.settings.keys() & set(LEFT_TO_PORTABLE)
]


def test_split_chunks_over_small_pages():
    """The first is split, and its parts go round the ring. The last has more queries than keys."""
    verify("chunked_prefill", [2300, 0, 150, 20], [33, 2, 150, 24])


def test_prompts_by_tma_under_a_window_with_sinks():
    sinks = torch.tensor([0.0, 3.0, -2.0, -torch.inf], device=DEVICE)
    verify("ragged_prefill", [1000, 33, 0], [70, 33, 1], window=800, sinks=sinks, strided=True)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the emulator counts")
def test_there_is_no_bank_conflict():
    with counted_launches() as launches:
        verify("chunked_prefill", [2300, 0, 150, 20], [3, 2, 1, 24])
    (counts,) = (each for each in launches if each.kernel == "hopper_prefill_kernel")
    assert counts.wavefronts == counts.ideal_wavefronts > 0


def test_a_prepared_call_reads_new_lengths_from_the_device():
    """As a CUDA graph does: in a longer stream, with spare rows and a spare sequence."""
    case = make_case("chunked_prefill", [2300, 150, 0], [33, 40, 0], device=DEVICE, **SHAPE)
    table, kv_lens = case.pages
    q = torch.nn.functional.pad(case.q, (0, 0, 0, 0, 3, 9))
    lengths = torch.zeros_like(kv_lens)
    options = {"return_lse": True}

    def step():
        call = prepare_chunked_prefill(
            q[3:], case.k, case.v, table, lengths, case.cu_seqlens_q, options, first_row=3
        )
        call(out, q, case.k, case.v)

    out = torch.ones_like(q)
    step()
    assert not out[3:76].any()
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    lengths.copy_(kv_lens)
    step()
    assert_matches(case, out[3:76])
    assert (out[:3] == 1).all() and (out[76:] == 1).all()


@pytest.mark.parametrize(
    ("kernel", "q_lens", "options", "arch", "by_gluon"),
    [
        ("ragged_prefill", [3], {}, "sm_90", True),
        ("chunked_prefill", [9], {"dtype": torch.float16, "dim": 64, "heads": 7}, "sm_90", True),
        ("chunked_prefill", [9], {"causal": False, "block_size": 1}, "sm_90", True),
        ("chunked_prefill", [8], {}, "sm_90", False),
        ("chunked_prefill", [9], {}, "sm_80", False),
        ("chunked_prefill", [9], {}, "sm_100", False),
        ("chunked_prefill", [9], {"dtype": torch.float32}, "sm_90", False),
        ("chunked_prefill", [9], {"dim": 96}, "sm_90", False),
        ("chunked_prefill", [9], {"block_size": 24}, "sm_90", False),
        ("chunked_prefill", [9], {"kv_dtype": torch.int8}, "sm_90", False),
        ("chunked_prefill", [9], {"parents": make_parents("binary", [9])}, "sm_90", False),
        ("chunked_prefill", [9], {"tile": Tile(64, 64, 4, 2)}, "sm_90", False),
        ("ragged_prefill", [9], {"softcap": 30.0}, "sm_90", False),
        ("ragged_prefill", [9], {"alibi_slopes": torch.ones(4)}, "sm_90", False),
    ],
    ids=str,
)
def test_which_calls_go_to_the_portable_kernels(kernel, q_lens, options, arch, by_gluon):
    case = shape_only_case(kernel, [40], q_lens, **SHAPE | options)
    with compiled_forms(arch) as forms:
        case.run(hopper)
    attention = {name for name, _ in forms if "prefill" in name}
    assert attention == {"hopper_prefill_kernel" if by_gluon else f"{kernel}_kernel"}


def test_queries_that_are_not_aligned_go_to_the_portable_kernel():
    case = shape_only_case("ragged_prefill", [40], **SHAPE)
    wider = case.q.new_empty(40, 4, 132)
    with compiled_forms("sm_90") as forms:
        replace(case, q=wider[..., :128]).run(hopper)
    assert {name for name, _ in forms} == {"ragged_prefill_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 256},
        {"block_size": 128, "causal": False, "dim": 64, "dtype": torch.float16},
        {"block_size": 256, "strided": True, "window": 700},
        {"block_size": 64, "heads": 1},
        {"causal": False, "lookahead": 150, "window": 400},
        {"tile": Tile(128, 64, 4, 4)},
        {"tile": Tile(128, 128, 4, 2)},
    ],
    ids=str,
)
def test_other_forms_on_long_contexts(options):
    verify("chunked_prefill", [2300, 900], [33, 200], **options)


@pytest.mark.slow
@pytest.mark.parametrize("problem", FAULTS)
def test_a_known_fault(problem):
    check_problem(Hopper(), problem)


@pytest.mark.slow
@settings(max_examples=CASES)
@given(st.randoms(), st.sampled_from(PREFILLS), st.integers(1, 5))
def test_random_cases(draw, kernel, stretch):
    problem = suited(any_problem(draw, kernel))
    check_problem(Hopper(), replace(problem, kv_lens=[n * stretch for n in problem.kv_lens]))
