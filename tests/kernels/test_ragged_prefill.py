import torch

from support.kernel_checks import case_for, every_backend, every_fast_dtype, module_of, run, verify


@every_fast_dtype
def test_prompts_of_mixed_lengths(backend, dtype):
    verify(case_for(backend, "ragged_prefill", [1, 200, 0, 64, 17], dtype=dtype), backend)


@every_backend
def test_key_offsets_default_to_query_offsets(backend):
    case = case_for(backend, "ragged_prefill", [9, 30])
    out = module_of(backend).ragged_prefill(case.q, case.k, case.v, case.cu_seqlens_q)
    assert torch.equal(out, run(case, backend))
