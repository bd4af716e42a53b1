"""What only the Triton kernels have: attention that is not causal, key tiles and split decodes."""

import pytest
import torch

from batchline_kernels.gpu.splits import plan_splits
from batchline_kernels.options import Features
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


@pytest.mark.parametrize("num_splits", [1, 2, 11, 128])
def test_any_number_of_splits(num_splits):
    sinks = torch.tensor([0.0, 3.0, -2.0, -torch.inf])
    case = case_for("triton", "paged_decode", [900, 0, 3], num_splits=num_splits, sinks=sinks)
    verify(case, "triton")


@pytest.mark.parametrize("host_kv_lens", [[1, 1], [10**6, 5]], ids=str)
def test_wrong_host_lengths_cost_speed_and_not_correctness(host_kv_lens):
    verify(case_for("triton", "paged_decode", [30, 700], host_kv_lens=host_kv_lens), "triton")


def test_a_long_sequence_among_short_ones_is_split_and_a_full_batch_is_not():
    def most_splits(lengths):
        plan = plan_splits(
            seqs=len(lengths),
            programs_per_seq=8,
            capacity=32768,
            sms=132,
            features=Features(scale=1.0, host_kv_lens=lengths),
        )
        return plan.most

    assert most_splits([32768] + [100] * 31) * 8 >= 132
    assert most_splits([2048] * 256) == 1
