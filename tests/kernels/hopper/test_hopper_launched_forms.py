"""The Gluon kernel as the GPU suite times it: 32:8 heads of size 128, and no LSE."""

import pytest
import torch

from batchline_kernels import hopper
from batchline_kernels.gpu.interpreter import launched_kernels
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches
from micro.problems import HEADS
from support.kernel_checks import DEVICE, on_hopper

pytestmark = [pytest.mark.slow, on_hopper]


@pytest.mark.parametrize(
    ("kernel", "kv_lens", "is_split"),
    [
        ("ragged_prefill", [420, 33], False),
        ("chunked_prefill", [420, 33], False),
        ("chunked_prefill", [2100, 33], True),
    ],
    ids=["ragged", "chunked-unsplit", "chunked-split"],
)
def test_a_timed_form(kernel, kv_lens, is_split):
    case = make_case(kernel, kv_lens, [32, 33], **HEADS, dtype=torch.bfloat16, device=DEVICE)
    with launched_kernels() as launched:
        assert_matches(case, case.run(hopper))
    assert "hopper_prefill_kernel" in launched
    assert ("merge_splits_kernel" in launched) == is_split
