"""Faults that have shipped in other attention kernels, ruled out in every kernel and backend."""

import mmap
from dataclasses import replace

import pytest
import torch

from support.kernel_checks import (
    case_for,
    device_of,
    every_backend,
    every_kernel,
    module_of,
    run,
    triton_and_cpu,
    verify,
)
from support.textbook_attention import keys_of

paged_kernels = pytest.mark.parametrize("kernel", ["chunked_prefill", "paged_decode"])
prefill_kernels = pytest.mark.parametrize("kernel", ["ragged_prefill", "chunked_prefill"])


def untouched(elements, device):
    """float32 memory. On a CPU, pages that are mapped but never touched cost nothing."""
    if device != "cpu":
        return torch.empty(elements, device=device)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    return torch.frombuffer(mmap.mmap(-1, 4 * elements, flags=flags), dtype=torch.float32)


@every_backend
@paged_kernels
def test_block_id_131072_does_not_overflow(backend, kernel):
    block = 131072  # 2^31 elements into a cache
    device = device_of(backend)
    small = case_for(backend, kernel, [16], [5], heads=8, kv_heads=8, dim=128)
    pool = untouched((block + 2) * 16 * 8 * 128, device).view(-1, 16, 8, 128)
    table = torch.full_like(small.pages.block_table, block)
    large = replace(small, k=pool[:-1], v=pool[1:], pages=small.pages._replace(block_table=table))
    module_of(backend).write_kv(
        k=small.k[keys_of(small)],
        v=small.v[keys_of(small)],
        k_cache=large.k,
        v_cache=large.v,
        slots=block * 16 + torch.arange(16, dtype=torch.int32, device=device),
    )
    assert torch.equal(run(large, backend), verify(small, backend))


@every_backend
@every_kernel
@pytest.mark.parametrize("strides", [(2**30, 32, 1), (32, 2**30, 1)], ids=["token", "head"])
def test_an_offset_of_2_to_the_31_does_not_overflow(backend, kernel, strides):
    """Row 262144 at stride 8192 is this offset. So is row 2 at stride 2^30, which takes 3 rows."""
    small = case_for(backend, kernel, [1, 1, 1], heads=3, kv_heads=3)
    memory = untouched(2**31 + 4096, device_of(backend))

    def spread(rows, offset):
        return memory.as_strided(rows.shape, strides, offset).copy_(rows)

    large = replace(small, q=spread(small.q, 0))
    if kernel == "ragged_prefill":
        large = replace(large, k=spread(small.k, 1024), v=spread(small.v, 2048))
    assert torch.equal(run(large, backend), verify(small, backend))


@every_backend
@paged_kernels
def test_one_key_with_nan_in_every_other_slot(backend, kernel):
    case = case_for(backend, kernel, [1], heads=2)
    torch.testing.assert_close(verify(case, backend), case.v[keys_of(case)])


@every_backend
@every_kernel
def test_nan_before_the_window_is_not_read(backend, kernel):
    case = case_for(backend, kernel, [32], [1], window=16)
    expected = verify(case, backend)
    before_the_window = tuple(index[:16] for index in keys_of(case))
    case.k[before_the_window] = torch.nan
    case.v[before_the_window] = torch.nan
    assert torch.equal(run(case, backend), expected)


@every_backend
@every_kernel
def test_an_empty_sequence_gives_zeros(backend, kernel):
    splits = {"num_splits": 2} if kernel == "paged_decode" else {}
    out = verify(case_for(backend, kernel, [1, 0], [1, 1], **splits), backend)
    assert out[0].any()
    assert not out[1].any()


@every_backend
@every_kernel
def test_an_empty_batch(backend, kernel):
    assert verify(case_for(backend, kernel, []), backend).shape == (0, 4, 32)


@every_backend
@prefill_kernels
@pytest.mark.parametrize("length", [32, 150])
def test_rows_whose_first_tile_is_wholly_masked(backend, kernel, length):
    case = case_for(backend, kernel, [length], heads=2, window=1)
    torch.testing.assert_close(verify(case, backend), case.v[keys_of(case)])


def assert_a_lone_key_gives_its_value(backend, kernel, score, **options):
    case = case_for(backend, kernel, [1], heads=2, dim=32, scale=1.0, **options)
    case.q.fill_(score / 32)
    case.k[keys_of(case)] = 1
    torch.testing.assert_close(run(case, backend), case.v[keys_of(case)])


@every_backend
@every_kernel
@pytest.mark.parametrize("score", [-6e4, 6e4])
def test_an_extreme_score(backend, kernel, score):
    assert_a_lone_key_gives_its_value(backend, kernel, score)


@pytest.mark.parametrize("backend", ["triton", "reference"])  # Numba has no softcap
@every_kernel
def test_an_extreme_score_under_a_softcap(backend, kernel):
    assert_a_lone_key_gives_its_value(backend, kernel, 5000, softcap=50.0)


@every_backend
@every_kernel
def test_a_window_of_two_attends_exactly_two_keys(backend, kernel):
    case = case_for(backend, kernel, [3], [1], window=2)
    case.q.zero_()
    case.v[keys_of(case)] = case.v.new_tensor([100, 2, 4]).view(3, 1, 1)
    assert (run(case, backend) == 3).all()


@triton_and_cpu
@every_kernel
@pytest.mark.parametrize("heads", [32, 5, 7, 3, 71])
def test_awkward_head_ratios(backend, kernel, heads):
    verify(case_for(backend, kernel, [70, 5], [9, 5], heads=heads, kv_heads=1), backend)


@triton_and_cpu
@every_kernel
@pytest.mark.parametrize("dim", [16, 80, 96, 256])
def test_awkward_head_sizes(backend, kernel, dim):
    verify(case_for(backend, kernel, [70, 5], [9, 5], dim=dim), backend)


@triton_and_cpu
@paged_kernels
@pytest.mark.parametrize("block_size", [1, 24, 48])
def test_awkward_block_sizes(backend, kernel, block_size):
    verify(case_for(backend, kernel, [70, 5], [9, 5], block_size=block_size), backend)
