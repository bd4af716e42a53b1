import torch

from batchline_kernels.verification.cases import make_case
from support.kernel_checks import verify


def test_prefill_rounds_little_on_wide_heads_with_large_scores():
    case = make_case(
        "chunked_prefill",
        kv_lens=[10, 98, 0],
        q_lens=[3, 55, 2],
        dim=256,
        block_size=256,
        kv_dtype=torch.float8_e4m3fn,
        scale=0.3,
        seed=113,
    )
    verify(case, "cpu")
