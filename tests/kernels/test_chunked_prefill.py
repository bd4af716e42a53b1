import pytest
import torch

from support.kernel_checks import case_for, every_dtype, run, verify


@every_dtype
@pytest.mark.parametrize("backend", ["triton", "cpu"])
def test_chunks_over_a_paged_context(backend, dtype):
    verify(
        case_for(backend, "chunked_prefill", [300, 40, 9, 77], [70, 40, 0, 1], dtype=dtype), backend
    )


@pytest.mark.parametrize("backend", ["triton", "cpu"])
def test_a_chunk_equals_the_tail_of_the_whole_prompt(backend):
    """The causal mask aligns bottom-right."""
    chunk = case_for(backend, "chunked_prefill", [100])
    q, *context, _ = chunk.arguments
    offsets = torch.tensor([0, 30], dtype=torch.int32, device=q.device)
    tail = type(chunk)(chunk.kernel, [30], [100], (q[70:], *context, offsets), {})
    whole = run(case_for(backend, "ragged_prefill", [100]), backend)
    torch.testing.assert_close(run(tail, backend), whole[70:])
