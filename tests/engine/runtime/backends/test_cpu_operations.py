import pytest
import torch

from batchline.model.operations import Operations
from batchline.runtime.backends.cpu_backend import CpuOperations
from batchline_kernels.layer_reference import Rotation


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def row_results(operations, inputs_dtype, dtype):
    def draw(*shape):
        return randn(*shape).to(inputs_dtype).to(dtype)

    cos = draw(5, 1, 12).repeat(1, 1, 2)
    sin = torch.cat([-draw(5, 1, 12).flip(0), draw(5, 1, 12).flip(0)], -1)
    residual = draw(5, 70)
    return (
        operations.add_and_norm(residual, draw(5, 70).flip(0), draw(70), 1e-5),
        residual,
        operations.add_and_norm(draw(5, 70), None, draw(70), 1e-5),
        operations.rotate(draw(5, 4, 24), 3, Rotation(cos, sin)),
        operations.rotate(draw(5, 4, 24), 3, Rotation(cos, sin, draw(3, 24), 1e-5)),
        operations.gate(draw(5, 102) * 64),
        operations.gate(draw(5, 102) * 2, "gelu_pytorch_tanh"),
        operations.gate(draw(5, 102) * 2**20, "gelu_pytorch_tanh"),
        operations.per_head_linear(draw(3, 24, 21).mT)(draw(5, 3, 30)[..., :24]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_row_operations_equal_pytorchs_in_float32(dtype):
    ours = row_results(CpuOperations(), inputs_dtype=dtype, dtype=dtype)
    expected = row_results(Operations(), inputs_dtype=dtype, dtype=torch.float32)
    torch.testing.assert_close(ours, [each.to(dtype) for each in expected])
