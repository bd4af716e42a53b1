"""What only the Triton kernels have: attention that is not causal, and key tiles."""

import pytest

from support.kernel_checks import case_for, verify


@pytest.mark.parametrize("causal", [True, False])
def test_query_and_key_lengths_may_differ(causal):
    case = case_for("triton", "ragged_prefill", [5, 90, 0], q_lens=[40, 7, 3], causal=causal)
    verify(case, "triton")


@pytest.mark.parametrize("kernel", ["chunked_prefill", "paged_decode"])
def test_a_table_narrower_than_the_key_tile_is_not_overrun(kernel):
    case = case_for("triton", kernel, [16], q_lens=[3])
    assert case.pages.block_table.shape == (1, 1)
    verify(case, "triton")
