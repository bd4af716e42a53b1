"""Seeded random cases. BATCHLINE_CASES sets how many each backend runs; `make fuzz` runs 2,000."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels.options import KERNELS
from batchline_kernels.verification.problems import (
    any_latent_problem,
    any_problem,
    with_any_value_size,
)
from batchline_kernels.verification.scenarios import check_problem
from support.kernel_checks import QUANTISED, Backend, on_the_cpu_fast_path

CASES = int(os.environ.get("BATCHLINE_CASES", "100"))
QUANTISED_NAMES = tuple(str(dtype).removeprefix("torch.") for dtype in QUANTISED)


def cpu_problem(draw, kernel, quantised=QUANTISED_NAMES):
    return on_the_cpu_fast_path(any_problem(draw, kernel, quantised))


def check_with_validation(backend, problem):
    check_problem(Backend(backend), problem.with_settings(problem.settings | {"check": True}))


@settings(max_examples=CASES)
@given(st.randoms(), st.sampled_from(KERNELS), st.booleans())
def test_triton_on_random_cases(draw, kernel, one_launch):
    backend = "mixed" if one_launch and kernel == "chunked_prefill" else "triton"
    check_with_validation(backend, any_problem(draw, kernel, QUANTISED_NAMES))


@settings(max_examples=CASES)
@given(st.randoms(), st.sampled_from(KERNELS))
def test_cpu_backend_on_random_cases(draw, kernel):
    check_with_validation("cpu", cpu_problem(draw, kernel))


@settings(max_examples=max(1, CASES // 10))
@given(st.randoms(), st.sampled_from((*KERNELS, "write_kv")))
def test_triton_on_random_head_sizes(draw, kernel):
    problem = with_any_value_size(draw, any_problem(draw, kernel, QUANTISED_NAMES))
    check_problem(Backend("triton"), problem)


@settings(max_examples=max(1, CASES // 5))
@given(st.randoms())
def test_triton_on_random_latent_decodes(draw):
    check_with_validation("triton", any_latent_problem(draw, QUANTISED_NAMES))


@pytest.mark.parametrize(("backend", "drawn"), [("triton", any_problem), ("cpu", cpu_problem)])
@settings(max_examples=max(1, CASES // 10))
@given(draw=st.randoms())
def test_random_cache_writes(backend, drawn, draw):
    check_problem(Backend(backend), drawn(draw, "write_kv", QUANTISED_NAMES))
