"""Triton's operations against PyTorch's, and single instructions against PTX's definitions."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from batchline_kernels.verification.emulator.driver import counted_launches
from batchline_kernels.verification.emulator.ptx import Unsupported

SIZE = tl.constexpr(256)


def apply(function, results, *inputs):
    """Run a jit function that returns `results` tensors, and return them as float64 rows."""
    out = torch.empty(results, SIZE.value, dtype=torch.float64)
    apply_kernel[(1,)](out, inputs, function)
    return out


@triton.jit
def apply_kernel(out, inputs, FUNCTION: tl.constexpr):
    index = tl.arange(0, SIZE)
    results = FUNCTION(tl.load(inputs[0] + index), tl.load(inputs[1] + index))
    for row in tl.static_range(len(results)):
        tl.store(out + row * SIZE + index, results[row].to(tl.float64))


@triton.jit
def on_integers(a, b):
    count = b & 7
    counted = tl.histogram(count.to(tl.int32), SIZE)
    return (
        a // b,
        a % b,
        a * b,
        a >> count,
        a << count,
        tl.abs(a),
        tl.cumsum(a, 0),
        tl.sort(a),
        counted,
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_divide_towards_zero_and_wrap_around(dtype):
    a, b = torch.randint(-(2**20), 2**20, (2, 256), generator=torch.manual_seed(0), dtype=dtype)
    b = b >> 4 | 1
    expected = [a.div(b, rounding_mode="trunc"), a.fmod(b), a * b, a >> (b & 7), a << (b & 7)]
    expected += [a.abs(), a.cumsum(0), a.sort().values, (b & 7).bincount(minlength=256)]
    assert torch.equal(apply(on_integers, 9, a, b), torch.stack([x.double() for x in expected]))


@triton.jit
def on_floats(a, b):
    size = tl.abs(a)
    logs = tl.log(size) + tl.sqrt(size) + tl.rsqrt(size) + tl.clamp(a, -2.0, 2.0)
    return tl.exp(a), logs, tl.sin(a), tl.erf(a), libdevice.tanh(a), a / b, tl.floor(a), a % b


def test_floats_and_libdevice():
    a, b = torch.randn(2, 256, generator=torch.manual_seed(0)) * 3
    found = apply(on_floats, 8, a, b)
    a, b = a.double(), b.double()
    logs = a.abs().log() + a.abs().sqrt() + a.abs().rsqrt() + a.clamp(-2, 2)
    expected = [a.exp(), logs, a.sin(), a.erf(), a.tanh(), a / b, a.floor(), a.fmod(b)]
    torch.testing.assert_close(found, torch.stack(expected), rtol=2e-6, atol=1e-6)


@triton.jit
def on_halves(a, b):
    return a + b, a * b, tl.maximum(a, b), a < b, a.to(tl.int32), -a


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_round_each_result(dtype):
    a, b = (torch.randn(2, 256, generator=torch.manual_seed(0)) * 9).to(dtype)
    expected = [a + b, a * b, a.maximum(b), a < b, a.int(), -a]
    assert torch.equal(apply(on_halves, 6, a, b), torch.stack([x.double() for x in expected]))


@triton.jit
def assembly_kernel(out, inputs, CODE: tl.constexpr):
    """Run inline PTX whose result is $0 and whose sources are $1 to $3, all of 32 bits."""
    a, b, c = tl.load(inputs), tl.load(inputs + 1), tl.load(inputs + 2)
    tl.store(out, tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, True, 1))


def assemble(code, *sources):
    as_bits = [
        torch.tensor(x).view(torch.uint32).item() if isinstance(x, float) else x for x in sources
    ]
    out = torch.zeros(1, dtype=torch.uint32)
    assembly_kernel[(1,)](out, torch.tensor([*as_bits, 0, 0][:3]).to(torch.uint32), code)
    return out.item()


@pytest.mark.parametrize(
    ("code", "sources", "expected"),
    [
        ("prmt.b32 $0, $1, $2, $3;", (0x33228100, 0x77665544, 0x9F70), 0xFF007700),
        ("bfe.s32 $0, $1, $2, $3;", (0x0B00, 8, 4), 2**32 - 5),
        ("bfe.u32 $0, $1, $2, $3;", (0xF0000000, 28, 8), 15),
        ("bfi.b32 $0, $1, $2, $3, 4;", (0xF5, 0xFFFF, 4), 0xFF5F),
        ("shr.s32 $0, $1, $2;", (0x80000000, 40), 0xFFFFFFFF),
        ("shl.b32 $0, $1, $2;", (1, 32), 0),
        ("shf.l.wrap.b32 $0, $1, $2, $3;", (0xA0000000, 0x0B, 36), 0xBA),
        ("mul.hi.s32 $0, $1, $2;", (2**32 - 1, 2), 0xFFFFFFFF),
        ("clz.b32 $0, $1;", (0x00F0,), 24),
        ("brev.b32 $0, $1;", (3,), 0xC0000000),
        ("fma.rn.f32 $0, $1, $2, $3;", (1 + 2**-23, 1 - 2**-23, -1.0), 0xA8800000),
        ("add.rp.f32 $0, $1, $2;", (1.0, 2.0**-30), 0x3F800001),
        ("add.rz.f32 $0, $1, $2;", (-1.0, 2.0**-30), 0xBF7FFFFF),
        ("max.f32 $0, $1, $2;", (math.nan, 1.0), 0x3F800000),
        ("ex2.approx.ftz.f32 $0, $1;", (-130.0,), 0),
        ("cvt.rzi.s32.f32 $0, $1;", (1e20,), 2**31 - 1),
        ("cvt.rni.s32.f32 $0, $1;", (2.5,), 2),
        ("cvt.rn.bf16x2.f32 $0, $1, $2;", (1.0, 1 + 3 * 2.0**-8), 0x3F803F82),
        ("cvt.rna.tf32.f32 $0, $1;", (1 + 2.0**-11,), 0x3F802000),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_an_instruction_at_its_edges(code, sources, expected):
    assert assemble(code, *sources) == expected


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("dp4a.u32.u32 $0, $1, $2, $3;", "dp4a.u32.u32"),
        ("add.sat.s32 $0, $1, $2;", "add.sat.s32"),  # a known instruction, and an unknown modifier
        ("mov.u32 $0, %smid;", "%smid"),
    ],
)
def test_what_is_lacking_is_refused_by_name(code, name):
    with pytest.raises(Unsupported, match=rf"(?s)lacks {name}\b.*test_emulated_instructions.py:"):
        assemble(code, 1, 2, 3)


@gluon.jit
def column_kernel(out, WIDTH: gl.constexpr):
    """Give each lane of one warp a row, in shared memory and in `out`."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [1, 0])
    rows = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None]
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    column = gl.allocate_shared_memory(gl.int32, [32, WIDTH], unswizzled).slice(0, 1, dim=1)
    column.store(rows)
    gl.store(out + rows * WIDTH, column.load(layout))


@pytest.mark.parametrize(("width", "sectors"), [(1, 4), (4, 16), (32, 32)])
def test_a_stride_costs_sectors_and_bank_conflicts(width, sectors):
    with counted_launches() as launches:
        column_kernel[(1,)](torch.zeros(32, width, dtype=torch.int32), width, num_warps=1)
    (counts,) = launches
    assert counts.sectors_stored == sectors
    assert counts.wavefronts == width * counts.ideal_wavefronts > 0
