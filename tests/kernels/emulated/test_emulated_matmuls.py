"""Plain matrix multiplies of small integers, whose products are exact in any order."""

import pytest
import torch

from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.verification.emulator.driver import counted_launches
from support import matmuls

on_hopper = pytest.mark.skipif(emulated_arch() != "sm_90", reason="it needs Hopper")
slow = pytest.mark.slow


def check(multiply, dtype=torch.bfloat16, sizes=(64, 256, 64), transposed="", **options):
    generator = torch.Generator().manual_seed(0)
    rows, depth, columns = sizes
    a = torch.randint(-4, 5, (rows, depth), generator=generator).float()
    b = torch.randint(-4, 5, (depth, columns), generator=generator).float()
    operands = [
        each.T.contiguous().to(dtype).T if name in transposed else each.to(dtype)
        for name, each in (("a", a), ("b", b))
    ]
    with counted_launches() as launches:
        assert torch.equal(multiply(*operands, **options).float(), a @ b)
    return launches[0]


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [
        (torch.bfloat16, ""),
        (torch.float16, "ab"),
        (torch.float32, "b"),
        (torch.int8, "b"),
        pytest.param(torch.float8_e4m3fn, "b", marks=on_hopper),
    ],
    ids=str,
)
def test_each_type_and_order(dtype, transposed):
    counts = check(matmuls.by_pointers, dtype, sizes=(128, 256, 64), transposed=transposed)
    assert counts.instructions["tensor"] > 0


@pytest.mark.parametrize("transposed", ["", pytest.param("ab", marks=slow)])
@pytest.mark.parametrize(("columns", "step"), [(16, 16), pytest.param(128, 64, marks=slow)])
def test_each_swizzle(columns, step, transposed):
    sizes = (128, 256, columns)
    check(matmuls.by_pointers, sizes=sizes, transposed=transposed, rows=128, step=step, warps=8)


def test_the_counts_are_those_of_the_arithmetic():
    counts = check(matmuls.by_pointers)
    # A warp's mma is 16 x 8 x 16, and its share of a wgmma is 16 x 64 x 16.
    columns = 64 if emulated_arch() == "sm_90" else 8
    assert counts.instructions["tensor"] == 64 * 64 * 256 // (16 * columns * 16)
    assert counts.sectors_loaded == 2 * (64 * 256 * 2) // 32
    assert counts.sectors_stored == 64 * 64 * 4 // 32


def test_programs_add_to_one_result_by_atomics():
    check(matmuls.by_atomics)


@pytest.mark.parametrize("multiply", [matmuls.by_host_descriptors, matmuls.by_device_descriptors])
def test_descriptors_with_boxes_that_overhang(multiply):
    counts = check(multiply, sizes=(100, 200, 40))
    assert (counts.instructions["tma"] > 0) == (emulated_arch() == "sm_90")


@on_hopper
@pytest.mark.parametrize("producer", ["tma", "cp.async"])
def test_gluon_with_specialised_warps(producer):
    check(matmuls.by_specialised_warps, sizes=(64, 448, 64), producer=producer)
