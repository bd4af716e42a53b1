import pytest
import torch

from batchline_kernels.verification.tracer import trace_launches
from support import mixed_backend
from support.kernel_checks import DEVICE, case_for, every_dtype, verify

KV_LENS = [90, 33, 1, 200, 70, 150]
Q_LENS = [1, 1, 1, 1, 70, 34]


@every_dtype
def test_decodes_prompts_and_chunks_in_one_launch(dtype):
    verify(case_for("mixed", "chunked_prefill", KV_LENS, Q_LENS, dtype=dtype), "mixed")


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter can be traced")
def test_a_decode_takes_the_small_tile_and_neighbours_differ_in_kind():
    case = case_for(
        "mixed",
        "chunked_prefill",
        kv_lens=[64, 64, 64 + 32],
        q_lens=[1, 1, 32],
        kv_heads=1,
        dtype=torch.float16,
    )
    with trace_launches() as trace:
        case.run(mixed_backend)
    (launch,) = trace.launches
    flops = [work.flops for _, work in sorted(launch.programs.items()) if work.flops]
    decode = 4 * 16 * 64 * 32
    assert [each == decode for each in flops] == [True, False, True, False]
