"""The kernels around attention, under the same tolerance rule and the same tracer."""

import pytest
import torch

from batchline_kernels import layer_reference, reference
from batchline_kernels.gpu.layers.add_and_norm import add_and_norm
from batchline_kernels.gpu.layers.rotate_and_store import RotateAndStore
from batchline_kernels.gpu.layers.silu_and_multiply import silu_and_multiply
from batchline_kernels.layer_reference import Rotation
from batchline_kernels.verification.caches import poisoned_cache
from batchline_kernels.verification.tolerance import assert_within_rule
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, QUANTISED, every_dtype


def randn(*shape, dtype):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, generator=generator).to(DEVICE, dtype)


def double(*values):
    return [each.double() if isinstance(each, torch.Tensor) else each for each in values]


@every_dtype
@pytest.mark.parametrize("has_update", [True, False])
@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 5), (37, 72), (3, 5120)])
def test_add_and_norm(rows, width, has_update, dtype):
    residual = randn(rows, width, dtype=dtype) * 300  # its squares overflow float16
    update = randn(rows, width, dtype=dtype).flip(1) if has_update else None
    rest = (update, randn(width, dtype=dtype), 1e-5)
    exact = layer_reference.add_and_norm(*double(residual, *rest))
    summed = residual.clone()
    plain = layer_reference.add_and_norm(summed, *rest)
    with trace_launches():
        out = add_and_norm(residual, *rest)
    assert torch.equal(residual, summed)
    assert_within_rule("output", out, plain=plain, exact=exact)


def test_a_row_of_zeros_norms_to_zeros():
    zeros = torch.zeros(1, 16, device=DEVICE)
    assert torch.equal(add_and_norm(zeros, None, zeros[0] + 1, 1e-6), zeros)


@every_dtype
@pytest.mark.parametrize(
    ("rows", "width", "size"), [(0, 8, 1), (1, 3, 1), (41, 96, 4), (2, 4500, 1), (2, 64, 60)]
)
@pytest.mark.parametrize("gelu", [False, True])
def test_silu_and_multiply(rows, width, size, gelu, dtype):
    gate_up = randn(rows, 2 * width, dtype=dtype) * size
    with trace_launches():
        out = silu_and_multiply(gate_up, gelu=gelu)
    gate = layer_reference.gelu_and_multiply if gelu else layer_reference.silu_and_multiply
    assert_within_rule("output", out, plain=gate(gate_up), exact=gate(gate_up.double()))


@every_dtype
@pytest.mark.parametrize("kv_dtype", [None, *QUANTISED], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "normed"),
    [(8, 2, 128, 16, False), (9, 3, 80, 5, True), (1, 1, 6, 1, True)],
)
def test_rotate_and_store(heads, kv_heads, dim, block_size, normed, kv_dtype, dtype):
    slots = torch.tensor([7, -1, 0, 19, 3], dtype=torch.int32, device=DEVICE)
    qkv = randn(len(slots), heads + 2 * kv_heads, dim, dtype=dtype)
    angle = randn(len(slots), 1, dim // 2, dtype=torch.float32)
    rotation = Rotation(
        cos=torch.cat([angle.cos(), angle.cos()], -1).to(dtype),
        sin=torch.cat([-angle.sin(), angle.sin()], -1).to(dtype),
        norm_weight=randn(heads + kv_heads, dim, dtype=dtype) if normed else None,
        eps=1e-6,
        norm_values=heads == 9,
    )
    given = qkv.clone()
    plain_qkv = qkv.clone()

    def new_cache():
        return poisoned_cache((20, block_size, kv_heads, dim), kv_dtype or dtype, DEVICE)

    cache = new_cache()
    with trace_launches():
        qk = RotateAndStore(*cache, heads)(qkv, rotation, slots)
    plain = layer_reference.rotate_and_store(plain_qkv, rotation, slots, *new_cache())
    exact = layer_reference.rotate(qkv[:, :-kv_heads].double(), Rotation(*double(*rotation)))
    assert_within_rule("output", qk, plain=plain, exact=exact)
    exact = given.double()
    layer_reference.norm_values(exact[:, -kv_heads:], rotation)
    assert_within_rule("values", qkv, plain=plain_qkv, exact=exact)

    expected = new_cache()
    expected.write(reference, qk[:, heads:], qkv[:, -kv_heads:], slots)
    assert cache.has_the_bits_of(expected)
