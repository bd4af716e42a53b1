import pytest
import torch

import batchline_kernels
from batchline_kernels import reference
from batchline_kernels.verification.caches import poisoned_cache
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, QUANTISED, every_dtype


@every_dtype
@pytest.mark.parametrize("kv_dtype", [None, *QUANTISED], ids=str)
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (1, 80), (24, 20)])
def test_write_equals_the_reference_bit_for_bit(dtype, kv_dtype, block_size, dim):
    torch.manual_seed(0)
    magnitudes = torch.logspace(-3, 3, 37)[:, None, None]
    fused = (torch.randn(37, 6, dim) * magnitudes).to(DEVICE, dtype)
    fused[5] = 0
    k, v = fused.chunk(2, dim=1)
    slots = torch.randperm(50 * block_size, device=DEVICE)[:37]
    slots[[3, 36]] = -1

    shape = (50, block_size, 3, dim)
    expected = poisoned_cache(shape, kv_dtype or dtype, DEVICE)
    expected.write(reference, k, v, slots)
    cache = poisoned_cache(shape, kv_dtype or dtype, DEVICE)
    assert not cache.has_the_bits_of(expected)
    with trace_launches():
        cache.write(batchline_kernels, k, v, slots)
    assert cache.has_the_bits_of(expected)
