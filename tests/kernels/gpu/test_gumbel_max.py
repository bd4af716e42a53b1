import math
import os
import subprocess
import sys

import pytest
import torch

from batchline_kernels import layer_reference as reference
from batchline_kernels.gpu.layers.gumbel_max import gumbel_max
from batchline_kernels.layer_reference import Draws, exponential_noise, random_bits
from support.kernel_checks import DEVICE, every_dtype

COMPILE = """
import torch
from batchline_kernels.gpu.layers.gumbel_max import Draws, gumbel_max
from batchline_kernels.verification.offline import compiling_for

for arch in ("sm_90", "gfx942"):
    with compiling_for(arch) as kernels:
        for rows in (1, 16, 37):
            integers = torch.empty(2 * rows, dtype=torch.int32, device="meta")
            floats = torch.empty(rows, device="meta")
            draws = Draws(integers[:rows], integers, floats, floats, floats, integers)
            gumbel_max(torch.empty(rows, 128_256, dtype=torch.bfloat16, device="meta"), draws)
    assert len(kernels) == 3 and len({kernel.hash for kernel in kernels}) == 1
"""


def random_keys(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, (count, 2), dtype=torch.int32, generator=generator)


@every_dtype
@pytest.mark.parametrize("vocab", [5, 4500])
def test_the_kernel_picks_the_references_tokens(dtype, vocab):
    torch.manual_seed(0)
    logits = (torch.randn(30, vocab) * 2).round().to(dtype)
    logits[:, 1] = -torch.inf
    rows = torch.randperm(30, dtype=torch.int32)[:24]
    best = logits[rows].amax(1).float()
    draws = Draws(
        rows=rows,
        keys=random_keys(24),
        inverse_temperatures=torch.tensor([1e-30, 0.3, 1, 1e5]).repeat(6),
        best_logits=best,
        floors=best - torch.tensor([torch.inf, 1, 3]).repeat(8),
        last_ties=torch.randint(vocab, (24,), dtype=torch.int32),
    )
    tokens = gumbel_max(logits.to(DEVICE), Draws(*(field.to(DEVICE) for field in draws)))
    assert torch.equal(tokens.cpu(), reference.gumbel_max(logits, draws))


def test_the_kernel_compiles_once_for_every_batch_size():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)


def test_the_extreme_noise_is_finite_and_above_zero():
    bits = torch.tensor([0, -(2**31), -1, 2**31 - 1], dtype=torch.int32)
    expected = [2**-31] * 2 + [24 * math.log(2)] * 2
    assert exponential_noise(bits).tolist() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("distance", [1, 2, 3, 256, 2**15, 2**16])
def test_the_noise_of_two_tokens_is_uniform_and_independent(distance):
    first = torch.arange(256, dtype=torch.int32)
    first = first // distance * 2 * distance + first % distance  # no token is in two pairs
    keys = random_keys(2000)
    left, right = (
        (torch.exp(-exponential_noise(random_bits(keys, tokens)).double()) * 32).long()
        for tokens in (first, first + distance)
    )
    counts = torch.bincount((left * 32 + right).flatten(), minlength=1024)
    expected = left.numel() / 1024
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    assert abs(chi_squared - 1023) < 4.5 * math.sqrt(2 * 1023)
