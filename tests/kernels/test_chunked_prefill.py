from dataclasses import replace

import torch

from support.kernel_checks import case_for, every_fast_dtype, run, triton_and_cpu, verify


@every_fast_dtype
def test_chunks_over_a_paged_context(backend, dtype):
    case = case_for(backend, "chunked_prefill", [300, 40, 9, 77], [70, 40, 0, 1], dtype=dtype)
    verify(case, backend)


@triton_and_cpu
def test_a_chunk_equals_the_tail_of_the_whole_prompt(backend):
    """The causal mask aligns bottom-right."""
    whole = run(case_for(backend, "ragged_prefill", [100]), backend)
    paged = case_for(backend, "chunked_prefill", [100])
    offsets = paged.cu_seqlens_q.new_tensor([0, 30])
    tail = replace(paged, q_lens=[30], q=paged.q[70:], cu_seqlens_q=offsets)
    torch.testing.assert_close(run(tail, backend), whole[70:])
