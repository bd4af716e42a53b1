"""Seeded random cases. BATCHLINE_CASES sets how many run for Triton; `make fuzz` runs 2,000."""

import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels.verification.cases import KERNELS
from support.kernel_checks import DTYPES, QUANTISED, case_for, verify

CASES = int(os.environ.get("BATCHLINE_CASES", "100"))


@st.composite
def problems(draw, fast_path_only=False):
    kernel = draw(st.sampled_from(KERNELS))
    longest = 1200 if kernel == "paged_decode" else 200
    kv_lens = draw(st.lists(st.integers(0, 20) | st.integers(0, longest), max_size=4))
    q_lens = [draw(st.integers(0, min(length + 3, 70))) for length in kv_lens]
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 5, 7, 8, 17]))
    options = {
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": draw(st.sampled_from([16, 32, 48, 64, 80, 96, 128, 256])),
        "block_size": draw(st.integers(1, 64) | st.sampled_from([16, 256, 300])),
        "window": draw(st.none() | st.integers(1, 300)),
        "scale": draw(st.sampled_from([None, 0.02, 0.3])),
        "seed": draw(st.integers(0, 2**16)),
    }
    if kernel != "ragged_prefill":
        options["kv_dtype"] = draw(st.none() | st.sampled_from(QUANTISED))
    if fast_path_only:
        return kernel, kv_lens, q_lens, options

    generator, heads = torch.Generator().manual_seed(options["seed"]), options["heads"]
    options["dim"] = draw(st.just(options["dim"]) | st.integers(16, 256))
    options["dtype"], options["strided"] = draw(st.sampled_from(DTYPES)), draw(st.booleans())
    options["softcap"] = draw(st.none() | st.sampled_from([1.0, 50.0]))
    if draw(st.booleans()):
        options |= {"causal": False, "lookahead": draw(st.none() | st.integers(0, 80))}
    if slopes := draw(st.sampled_from([None, (heads,), (len(kv_lens), heads)])):
        options["alibi_slopes"] = torch.rand(slopes, generator=generator) * 0.3
    if draw(st.booleans()):
        options["sinks"] = torch.randn(heads, generator=generator) * 2
    if kernel == "paged_decode":
        splits = [
            {},
            {"num_splits": 1},
            {"num_splits": 9},
            {"batch_invariant": True},
            {"host_kv_lens": kv_lens},
        ]
        options |= draw(st.sampled_from(splits))
    return kernel, kv_lens, q_lens, options


@settings(max_examples=CASES)
@given(problems())
def test_triton_on_random_cases(problem):
    verify(case_for("triton", *problem[:3], check=True, **problem[3]))


@settings(max_examples=CASES)
@given(problems(fast_path_only=True))
def test_cpu_backend_on_random_cases(problem):
    verify(case_for("cpu", *problem[:3], check=True, **problem[3]), "cpu")


def test_cpu_prefill_rounds_little_on_wide_heads_with_large_scores():
    shape = {
        "heads": 4,
        "kv_heads": 2,
        "dim": 256,
        "block_size": 256,
        "kv_dtype": torch.float8_e4m3fn,
    }
    verify(
        case_for("cpu", "chunked_prefill", [10, 98, 0], [3, 55, 2], scale=0.3, seed=113, **shape),
        "cpu",
    )
