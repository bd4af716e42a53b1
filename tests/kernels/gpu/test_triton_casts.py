import pytest
import torch
import triton
import triton.language as tl

from support.kernel_checks import DEVICE, QUANTISED, fp8_values


@triton.jit
def round_trip(source, narrowed, widened, N: tl.constexpr):
    index = tl.arange(0, N)
    value = tl.load(source + index).to(narrowed.dtype.element_ty)
    tl.store(narrowed + index, value)
    tl.store(widened + index, value.to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *QUANTISED[1:]], ids=str)
def test_narrowing_rounds_as_pytorch_does(dtype):
    exact = fp8_values()
    fp8_ties = (exact[1:] + exact[:-1]) / 2
    awkward = torch.tensor([1.97, 1 + 2**-8, 1 + 3 * 2**-8])
    positive = torch.cat([exact, fp8_ties, awkward, torch.logspace(-5, 2.6, 256)])
    values = torch.cat([positive, -positive]).to(DEVICE)
    narrowed = torch.empty_like(values, dtype=dtype)
    widened = torch.empty_like(values)
    round_trip[(1,)](source=values, narrowed=narrowed, widened=widened, N=len(values))
    assert torch.equal(narrowed.float(), values.to(dtype).float())
    assert torch.equal(widened, narrowed.float())
