import pytest
import torch
import triton
import triton.language as tl

from batchline_kernels import cpu, reference, write_kv
from batchline_kernels.gpu.casts import narrow
from batchline_kernels.verification.cases import poisoned_cache
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, QUANTISED, every_dtype


@every_dtype
@pytest.mark.parametrize("kv_dtype", [None, *QUANTISED], ids=str)
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (1, 80), (24, 20)])
def test_write_equals_the_reference_bit_for_bit(dtype, kv_dtype, block_size, dim):
    torch.manual_seed(0)
    fused = (torch.randn(37, 6, dim) * torch.logspace(-3, 3, 37)[:, None, None]).to(DEVICE, dtype)
    fused[5] = 0
    slots = torch.randperm(50 * block_size, device=DEVICE)[:37]
    slots[[3, 36]] = -1
    written = []
    for write in (write_kv, reference.write_kv):
        caches, scales = poisoned_cache((50, block_size, 3, dim), kv_dtype or dtype, DEVICE)
        with trace_launches():
            write(fused[:, :3], fused[:, 3:], *caches, slots, **scales)
        written.append([x.view(torch.uint8) for x in (*caches, *scales.values())])
    assert all(map(torch.equal, *written))


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_cpu_write_equals_the_reference_bit_for_bit(kv_dtype):
    torch.manual_seed(0)
    fused = (
        torch.randn(200, 4, 128)
        * torch.logspace(-3, 3, 200)[:, None, None]
        * torch.logspace(-6, 0, 128)
    )
    fp8_values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    fused[0], fused[1], fused[2] = (
        0,
        448,
        -127,
    )  # the last two give a scale of 1, so these ties stay ties
    fused[1, :, :126], fused[2, :, :127] = (
        (fp8_values[1:] + fp8_values[:-1]) / 2,
        torch.arange(127) - 63.5,
    )
    slots = torch.randperm(240)[:200]
    slots[[3, 199]] = -1
    written = []
    for backend in (cpu, reference):
        caches, scales = poisoned_cache((10, 24, 2, 128), kv_dtype, "cpu")
        backend.write_kv(fused[:, :2], fused[:, 2:], *caches, slots, **scales)
        written.append([x.view(torch.uint8) for x in (*caches, *scales.values())])
    assert all(map(torch.equal, *written))


@pytest.mark.parametrize("kv_dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_cpu_write_does_not_hide_a_nan(kv_dtype):
    k = torch.ones(1, 2, 16)
    k[0, 1, 5] = torch.nan
    caches, scales = poisoned_cache((1, 1, 2, 16), kv_dtype, "cpu")
    cpu.write_kv(k, k, *caches, torch.tensor([0]), **scales)
    assert scales["k_scale"].flatten().isnan().tolist() == [False, True]


def test_the_reference_puts_a_token_in_its_slot_and_touches_no_other():
    (k_cache, v_cache), _ = poisoned_cache((3, 4, 1, 2), torch.float32, "cpu")
    k = torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    reference.write_kv(k, -k, k_cache, v_cache, torch.tensor([9, -1]))
    assert k_cache[2, 1, 0].tolist() == [1, 2] and v_cache[2, 1, 0].tolist() == [-1, -2]
    assert k_cache.isfinite().sum() == v_cache.isfinite().sum() == 2


@pytest.mark.parametrize(
    ("kv_dtype", "step"), [(torch.int8, 1 / 254), (torch.float8_e4m3fn, 1 / 28)]
)
def test_quantisation_error_is_half_a_step_at_any_magnitude(kv_dtype, step):
    rows = (
        torch.randn(9, 2, 64, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-4, 4, 9)[:, None, None]
    )
    codes, scales = reference.quantise(rows, kv_dtype)
    error = (codes.float() * scales[..., None] - rows).abs().amax(-1)
    assert (error <= 1.001 * step * rows.abs().amax(-1)).all()


@triton.jit
def round_trip(source, narrowed, widened, N: tl.constexpr):
    index = tl.arange(0, N)
    value = narrow(tl.load(source + index), narrowed.dtype.element_ty)
    tl.store(narrowed + index, value)
    tl.store(widened + index, value.to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *QUANTISED[1:]], ids=str)
def test_narrowing_rounds_as_pytorch_does(dtype):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    values = torch.cat(
        [codes, ties, torch.tensor([1.97, 1 + 2**-8, 1 + 3 * 2**-8]), torch.logspace(-5, 2.6, 256)]
    )
    values = torch.cat([values, -values]).to(DEVICE)
    narrowed, widened = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    round_trip[(1,)](values, narrowed, widened, len(values))
    assert torch.equal(narrowed.float(), values.to(dtype).float())
    assert torch.equal(widened, narrowed.float())
