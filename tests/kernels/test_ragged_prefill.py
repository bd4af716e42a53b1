import pytest
import torch

from support.kernel_checks import BACKENDS, case_for, every_backend, every_dtype, run, verify


@every_dtype
@pytest.mark.parametrize("backend", ["triton", "cpu"])
def test_prompts_of_mixed_lengths(backend, dtype):
    verify(case_for(backend, "ragged_prefill", [1, 200, 0, 64, 17], dtype=dtype), backend)


@pytest.mark.parametrize("causal", [True, False])
def test_query_and_key_lengths_may_differ(causal):
    verify(case_for("triton", "ragged_prefill", [5, 90, 0], [40, 7, 3], causal=causal))


@every_backend
def test_key_offsets_default_to_query_offsets(backend):
    case = case_for(backend, "ragged_prefill", [9, 30])
    assert torch.equal(BACKENDS[backend].ragged_prefill(*case.arguments[:4]), run(case, backend))
