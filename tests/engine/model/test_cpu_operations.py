import os
import subprocess
import sys

import pytest
import torch

from batchline.model.cpu_operations import CpuOperations
from batchline.model.operations import Operations
from batchline_kernels.cpu import matmul
from batchline_kernels.cpu.simd import WIDE
from batchline_kernels.layer_reference import Rotation


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("prepack", [True, False])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(0, 8, 8), (1, 64, 5), (6, 257, 64), (7, 3, 769), (50, 130, 2000)],
)
def test_linear(prepack, rows, outputs, inputs):
    x = randn(rows, inputs)
    weight = randn(outputs, inputs)
    bias = randn(outputs)
    operations = CpuOperations()
    operations.prepack = prepack
    out = operations.linear(weight, bias)(x).double()
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(out, expected, atol=1e-7 * inputs + 1e-5, rtol=1e-5)


def test_bfloat16_weights_take_half_the_room_and_change_no_bit():
    x = randn(9, 800)
    narrow = randn(65, 800).bfloat16().float()
    wide = torch.cat([narrow[:64], randn(1, 800)])
    assert 2 * matmul.pack(narrow.numpy()).nbytes == matmul.pack(wide.numpy()).nbytes
    operations = CpuOperations()
    operations.prepack = True
    assert torch.equal(*(operations.linear(weight, None)(x)[:, :64] for weight in (narrow, wide)))


def test_row_operations_equal_pytorchs():
    angle = randn(5, 1, 12)
    cos = torch.cat([angle.cos()] * 2, -1)
    sin = torch.cat([-angle.sin(), angle.sin()], -1)
    results = [
        (
            operations.add_and_norm(randn(5, 70), randn(5, 70) ** 2, randn(70), 1e-5),
            operations.rotate(randn(5, 4, 24), 3, Rotation(cos, sin)),
            operations.rotate(randn(5, 4, 24), 3, Rotation(cos, sin, randn(3, 24), 1e-5)),
            operations.gate(randn(5, 96) * 60),
        )
        for operations in (CpuOperations(), Operations())
    ]
    torch.testing.assert_close(*results)


@pytest.mark.skipif(WIDE != 64, reason="the other tests already run the narrow vectors")
def test_the_kernels_as_built_for_avx2():
    script = """
import warnings
import torch
from batchline.model.cpu_operations import CpuOperations
from batchline_kernels import cpu
from batchline_kernels.verification import cases, tolerance
assert cpu.simd.WIDE == 16
warnings.filterwarnings("error", ".*reference")  # which would be compared with itself
x = torch.randn(7, 40)
weight = torch.randn(50, 40).bfloat16().float()
torch.testing.assert_close(CpuOperations().linear(weight, None)(x), x @ weight.T, atol=1e-4, rtol=0)
for kernel in cases.KERNELS:
    case = cases.make_case(kernel, [150, 3], [40, 3], heads=6, window=90)
    tolerance.assert_matches(case, case.run(cpu))
"""
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | avx2, check=True)
