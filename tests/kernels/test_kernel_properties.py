"""Seeded random cases. BATCHLINE_CASES sets how many each backend runs; `make fuzz` runs 2,000."""

import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels.verification.cases import KERNELS
from support.kernel_checks import DTYPES, QUANTISED, case_for, verify

CASES = int(os.environ.get("BATCHLINE_CASES", "100"))


@st.composite
def fast_path_problems(draw):
    """Keywords of `make_case`, within the CPU backend's fast path."""
    kernel = draw(st.sampled_from(KERNELS))
    longest = {"ragged_prefill": 200, "chunked_prefill": 600, "paged_decode": 1200}[kernel]
    kv_lens = draw(st.lists(st.integers(0, 20) | st.integers(0, longest), max_size=4))
    q_lens = [draw(st.integers(0, min(length + 3, 70))) for length in kv_lens]
    kv_heads = draw(st.integers(1, 3))
    group = draw(st.sampled_from([1, 2, 3, 4, 5, 7, 8, 17]))
    problem = {
        "kernel": kernel,
        "kv_lens": kv_lens,
        "q_lens": q_lens,
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": draw(st.sampled_from([16, 32, 48, 64, 80, 96, 128, 256])),
        "block_size": draw(st.integers(1, 64) | st.sampled_from([16, 256, 300])),
        "window": draw(st.none() | st.integers(1, 300)),
        "scale": draw(st.sampled_from([None, 0.02, 0.3])),
        "seed": draw(st.integers(0, 2**16)),
    }
    if kernel != "ragged_prefill":
        problem["kv_dtype"] = draw(st.none() | st.sampled_from(QUANTISED))
    return problem


@st.composite
def any_problems(draw):
    problem = draw(fast_path_problems())
    generator = torch.Generator().manual_seed(problem["seed"])
    heads = problem["heads"]
    seqs = len(problem["kv_lens"])
    problem["dim"] = draw(st.just(problem["dim"]) | st.integers(16, 256))
    problem["dtype"] = draw(st.sampled_from(DTYPES))
    problem["strided"] = draw(st.booleans())
    problem["softcap"] = draw(st.none() | st.sampled_from([1.0, 50.0]))
    if draw(st.booleans()):
        problem["causal"] = False
        problem["lookahead"] = draw(st.none() | st.integers(0, 80))
    if slopes_shape := draw(st.sampled_from([None, (heads,), (seqs, heads)])):
        problem["alibi_slopes"] = torch.rand(slopes_shape, generator=generator) * 0.3
    if draw(st.booleans()):
        problem["sinks"] = torch.randn(heads, generator=generator) * 2
    if problem["kernel"] == "paged_decode":
        splits = [
            {},
            {"num_splits": 1},
            {"num_splits": 9},
            {"batch_invariant": True},
            {"host_kv_lens": problem["kv_lens"]},
        ]
        problem |= draw(st.sampled_from(splits))
    return problem


@settings(max_examples=CASES)
@given(any_problems(), st.booleans())
def test_triton_on_random_cases(problem, one_launch):
    backend = "mixed" if one_launch and problem["kernel"] == "chunked_prefill" else "triton"
    verify(case_for(backend, check=True, **problem), backend)


@settings(max_examples=CASES)
@given(fast_path_problems())
def test_cpu_backend_on_random_cases(problem):
    verify(case_for("cpu", check=True, **problem), "cpu")
