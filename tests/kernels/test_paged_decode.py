import pytest
import torch

from batchline_kernels.gpu.splits import plan_splits
from batchline_kernels.options import Features
from batchline_kernels.verification.cases import Case
from support.kernel_checks import case_for, every_dtype, run, verify


@every_dtype
@pytest.mark.parametrize("backend", ["triton", "cpu"])
def test_sequences_of_mixed_lengths(backend, dtype):
    verify(case_for(backend, "paged_decode", [1, 1100, 16, 0, 65], dtype=dtype), backend)


@pytest.mark.parametrize("num_splits", [1, 2, 11, 128])
def test_any_number_of_splits(num_splits):
    sinks = torch.tensor([0.0, 3.0, -2.0, -torch.inf])
    verify(case_for("triton", "paged_decode", [900, 0, 3], num_splits=num_splits, sinks=sinks))


def test_wrong_host_lengths_cost_speed_and_not_correctness():
    for host_kv_lens in ([1, 1], [10**6, 5]):
        verify(case_for("triton", "paged_decode", [30, 700], host_kv_lens=host_kv_lens))


def test_a_long_sequence_among_short_ones_is_split_and_a_full_batch_is_not():
    def plan(lengths):
        return plan_splits(len(lengths), 8, 32768, 132, Features(1.0, host_kv_lens=lengths))

    assert plan([32768] + [100] * 31).most * 8 >= 132
    assert plan([2048] * 256).most == 1


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("triton", torch.float32), ("triton", torch.bfloat16), ("cpu", torch.float32)],
)
def test_batch_invariance(backend, dtype, window):
    lengths, outputs = [1300, 40, 600], []
    for block_size in (16, 7, 2048):
        batch = case_for(
            backend, "paged_decode", lengths, block_size=block_size, dtype=dtype, window=window
        )
        outputs.append(run(batch, backend, batch_invariant=True))
        q, k_cache, v_cache, table, kv_lens = batch.arguments
        for seq, length in enumerate(lengths):
            own = slice(seq, seq + 1)
            arguments = (
                q[own],
                k_cache,
                v_cache,
                table[own, : -(-length // block_size)],
                kv_lens[own],
            )
            alone = Case(batch.kernel, [1], [length], arguments, batch.options)
            assert torch.equal(run(alone, backend, batch_invariant=True), outputs[0][own])
    assert all(torch.equal(output, outputs[0]) for output in outputs)
