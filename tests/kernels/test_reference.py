import math

import pytest
import torch
import torch.nn.functional as F

from batchline_kernels import reference
from batchline_kernels.verification.caches import poisoned_cache
from batchline_kernels.verification.cases import make_case
from support.kernel_checks import every_kernel


@every_kernel
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 5, "scale": 0.3}])
def test_reference_equals_sdpa(kernel, options):
    kv_len = 29
    q_len = 1 if kernel == "paged_decode" else 11
    packed = make_case("ragged_prefill", [kv_len], [q_len], heads=6, dtype=torch.float64)
    mask = torch.ones(q_len, kv_len, dtype=torch.bool)
    if options.get("causal", True):
        mask = mask.tril(kv_len - q_len)
    if "window" in options:
        mask = mask.triu(kv_len - q_len - options["window"] + 1)
    expected = F.scaled_dot_product_attention(
        packed.q.transpose(0, 1),
        packed.k.transpose(0, 1),
        packed.v.transpose(0, 1),
        attn_mask=mask,
        scale=options.get("scale"),
        enable_gqa=True,
    )
    case = make_case(
        kernel,
        kv_lens=[kv_len],
        q_lens=[q_len],
        heads=6,
        block_size=4,
        dtype=torch.float64,
        **options,
    )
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
def test_a_case_worked_out_on_paper(options, weights, total):
    """One query; two keys that score 0 and ln 3, with values 10 and 20."""
    out, lse = reference.ragged_prefill(
        q=torch.ones(1, 1, 1),
        k=torch.tensor([0.0, math.log(3)]).view(2, 1, 1),
        v=torch.tensor([10.0, 20.0]).view(2, 1, 1),
        cu_seqlens_q=torch.tensor([0, 1]),
        cu_seqlens_k=torch.tensor([0, 2]),
        return_lse=True,
        **options,
    )
    assert out.item() == pytest.approx((10 * weights[0] + 20 * weights[1]) / total)
    assert lse.item() == pytest.approx(math.log(total))


def test_a_write_puts_a_token_in_its_slot_and_touches_no_other():
    cache = poisoned_cache((3, 4, 1, 2), torch.float32, "cpu")
    k = torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    cache.write(reference, k, -k, slots=torch.tensor([9, -1]))
    assert cache.k[2, 1, 0].tolist() == [1, 2]
    assert cache.v[2, 1, 0].tolist() == [-1, -2]
    assert cache.k.isfinite().sum() == cache.v.isfinite().sum() == 2


@pytest.mark.parametrize(
    ("kv_dtype", "half_step"), [(torch.int8, 1 / 254), (torch.float8_e4m3fn, 1 / 28)]
)
def test_quantisation_error_is_half_a_step_at_any_magnitude(kv_dtype, half_step):
    magnitudes = torch.logspace(-4, 4, 9)[:, None, None]
    rows = torch.randn(9, 2, 64, generator=torch.Generator().manual_seed(0)) * magnitudes
    codes, scales = reference.quantise(rows, kv_dtype)
    error = (codes.float() * scales[..., None] - rows).abs().amax(-1)
    assert (error <= 1.001 * half_step * rows.abs().amax(-1)).all()
