import pytest
import torch

from batchline_kernels import reference
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches


@pytest.mark.parametrize("factor", [0, 1.05, torch.nan])
def test_wrong_output_at_a_long_context_is_rejected(factor):
    case = make_case("paged_decode", [16384], dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="output is off by"):
        assert_matches(case, case.run(reference) * factor)


def test_a_wrong_lse_is_rejected():
    case = make_case("paged_decode", [40])
    out, lse = case.run_with_lse(reference)
    with pytest.raises(AssertionError, match="LSE is off by"):
        assert_matches(case, out, lse + 1e-3)
