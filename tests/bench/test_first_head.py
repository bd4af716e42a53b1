import pytest
import torch

import batchline_kernels
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tracer import trace_launches
from helpers.first_head import trace_through_first_head


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can be traced")
@pytest.mark.parametrize("kernel", ["paged_decode", "chunked_prefill"])
def test_it_equals_the_whole_trace(kernel):
    case = make_case(kernel, [700, 30], [3, 9], heads=6, kv_heads=3, dtype=torch.float16)
    with trace_launches(checks=False) as whole:
        case.run(batchline_kernels)
    assert len(whole.launches) == 3
    assert trace_through_first_head(case).launches == whole.launches
