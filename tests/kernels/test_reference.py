import math

import pytest
import torch
import torch.nn.functional as F

from batchline_kernels import reference
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches


@pytest.mark.parametrize("kernel", ["ragged_prefill", "chunked_prefill", "paged_decode"])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 5, "scale": 0.3}])
def test_reference_equals_sdpa(kernel, options):
    q_len = 1 if kernel == "paged_decode" else 11
    packed = make_case("ragged_prefill", [29], [q_len], heads=6, dtype=torch.float64)
    q, k, v = (x.transpose(0, 1) for x in packed.arguments[:3])
    mask = torch.ones(q_len, 29, dtype=torch.bool)
    if options.get("causal", True):
        mask = mask.tril(29 - q_len).triu(29 - q_len - options.get("window", 99) + 1)
    expected = F.scaled_dot_product_attention(
        q, k, v, mask, scale=options.get("scale"), enable_gqa=True
    )
    case = make_case(kernel, [29], [q_len], heads=6, block_size=4, dtype=torch.float64, **options)
    torch.testing.assert_close(case.run(reference), expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("options", "weights", "total"),
    [
        ({}, (1, 3), 4),
        ({"sinks": torch.tensor([math.log(4)])}, (1, 3), 8),
        ({"alibi_slopes": torch.tensor([math.log(2)])}, (0.5, 3), 3.5),
        ({"window": 1}, (0, 3), 3),
        ({"softcap": 1.0}, (1, math.exp(0.8)), 1 + math.exp(0.8)),  # tanh(ln 3) = 0.8
    ],
)
def test_a_case_worked_out_by_hand(options, weights, total):
    """One query; two keys that score 0 and ln 3, with values 10 and 20."""
    q, k, v = (torch.tensor(x)[:, None, None] for x in ([1.0], [0.0, math.log(3)], [10.0, 20.0]))
    out, lse = reference.ragged_prefill(
        q, k, v, torch.tensor([0, 1]), torch.tensor([0, 2]), return_lse=True, **options
    )
    assert out.item() == pytest.approx((10 * weights[0] + 20 * weights[1]) / total)
    assert lse.item() == pytest.approx(math.log(total))


@pytest.mark.parametrize("fault", [torch.zeros_like, lambda x: x * 1.05, lambda x: x * torch.nan])
def test_the_tolerance_rule_rejects_wrong_output_at_a_long_context(fault):
    case = make_case("paged_decode", [16384], dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="off by"):
        assert_matches(case, fault(case.run(reference)))
