import pytest
import torch

from batchline_kernels import layer_reference
from batchline_kernels.gpu.layers.grouped_matmul import grouped_matmul
from batchline_kernels.layer_reference import group_by_expert
from batchline_kernels.verification.tolerance import assert_within_rule
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, every_dtype


def problem(tokens, experts, active, inputs, outputs, row_a_pair=False, skew=0.0):
    generator = torch.Generator().manual_seed(tokens)
    logits = torch.randn(tokens, experts, generator=generator) + skew * torch.arange(experts)
    x = torch.randn(tokens * (active if row_a_pair else 1), inputs, generator=generator)
    weights = torch.randn(experts, outputs, inputs, generator=generator) / inputs**0.5
    biases = torch.randn(experts, outputs, generator=generator)
    return logits.topk(active).indices, x, weights, biases


@pytest.mark.parametrize("row_a_pair", [False, True])
def test_the_reference_gives_each_pair_its_own_experts_product(row_a_pair):
    chosen, x, weights, biases = problem(9, 5, 2, 7, 6, row_a_pair)
    out = layer_reference.grouped_matmul(x, group_by_expert(chosen, 5), weights, biases)
    for pair, expert in enumerate(chosen.flatten().tolist()):
        row = x[pair if row_a_pair else pair // 2]
        torch.testing.assert_close(out[pair], weights[expert] @ row + biases[expert])


@every_dtype
@pytest.mark.parametrize(
    ("shape", "has_bias"),
    [
        ((1, 33, 4, 128, 64), False),  # most experts are idle
        ((1, 1, 1, 5, 3), True),
        ((37, 3, 2, 136, 130), True),  # no size fills its tile
        ((70, 6, 2, 64, 20, True, 9.0), True),  # two experts get every token
        ((16, 2, 2, 32, 16, True), False),  # each expert fills a tile exactly
    ],
)
def test_the_kernel_equals_the_reference(shape, has_bias, dtype):
    chosen, *tensors = problem(*shape)
    x, weights, biases = (each.to(DEVICE, dtype) for each in tensors)
    groups = group_by_expert(chosen.to(DEVICE), len(weights))

    def run(function, dtype):
        return function(
            x.to(dtype), groups, weights.to(dtype), biases.to(dtype) if has_bias else None
        )

    with trace_launches():
        out = run(grouped_matmul, dtype)
    plain = run(layer_reference.grouped_matmul, dtype)
    exact = run(layer_reference.grouped_matmul, torch.float64)
    assert_within_rule("output", out, plain=plain, exact=exact)
