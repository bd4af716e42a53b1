"""The census against the whole emulator, and on kernels that follow their own results."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import batchline_kernels
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.emulator.census import BYTES, FLOPS, INSTRUCTIONS, MATRIX
from batchline_kernels.verification.emulator.driver import counted_launches, take_census
from batchline_kernels.verification.emulator.ptx import KernelFault, Unsupported
from kernel_check.floor import FLOPS_PER_CYCLE, Demand


def test_a_split_decode_has_the_counts_of_the_whole_emulator():
    shape = {"heads": 4, "kv_heads": 1, "dim": 128, "dtype": torch.bfloat16}
    case = make_case("paged_decode", [1100, 0, 70], **shape)
    with counted_launches() as launches:
        case.run(batchline_kernels)
    census = take_census(lambda: case.run(batchline_kernels))
    for whole, launch in zip(launches, census.launches, strict=True):
        totals = launch.programs.sum(axis=0)
        assert totals[MATRIX] == whole.instructions["tensor"]
        assert totals[INSTRUCTIONS] == pytest.approx(whole.instructions.total(), rel=0.01)
    assert census.footprint.distinct_bytes([case.k, case.v]) == (1170 * 2 * 128 * 2, 0)

    tensor, _, issue, _ = Demand.of(census).cycles[1].sum(axis=0)
    totals = census.launches[1].programs.sum(axis=0)
    assert tensor == pytest.approx(totals[FLOPS] / FLOPS_PER_CYCLE)
    assert 0.5 < 4 * issue / totals[INSTRUCTIONS] < 1.2


@triton.jit
def score(scores, x):
    row = tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256))
    tl.store(scores + tl.program_id(0), tl.sum(row))


@triton.jit
def copy_chosen(out, x, chosen):
    if tl.load(chosen + tl.program_id(0)) > 0:
        row = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 128 + tl.arange(0, 128)
        tl.store(out + row, tl.load(x + row))


@pytest.mark.parametrize("between", [lambda x: x, lambda x: (x > 0).int()], ids=["direct", "torch"])
def test_a_branch_on_an_earlier_launchs_floats_is_followed(between):
    x = torch.randn(150, 256, generator=torch.Generator().manual_seed(0))

    def call():
        scores = torch.zeros(150)
        score[(150,)](scores, x)
        copy_chosen[150, 2](torch.empty_like(x), x, between(scores))

    copied = take_census(call).launches[1].programs[:, BYTES] > 1024
    assert np.array_equal(copied, (x.sum(1) > 0).repeat(2))


def test_a_stray_access_and_a_long_count_are_refused():
    def call():
        score[(3,)](torch.zeros(3), torch.zeros(2, 256))

    with pytest.raises(KernelFault, match="outside its tensor"):
        take_census(call)
    with pytest.raises(Unsupported, match="too long"):
        take_census(lambda: score[(2,)](torch.zeros(2), torch.zeros(2, 256)), seconds=-1)


@triton.jit
def copy_boxes(out, x):
    out.store([tl.program_id(0) * 16, 0], x.load([0, 0]) + 1)


def test_a_box_that_every_program_loads_is_distinct_once():
    out, x = (TensorDescriptor.from_tensor(torch.zeros(64, 32), [16, 32]) for _ in range(2))
    census = take_census(lambda: copy_boxes[(3,)](out, x))
    assert census.footprint.distinct_bytes([out.base, x.base]) == (2048, 3 * 2048)
