"""Faults that have shipped in other attention kernels, each ruled out in every kernel and backend."""

import mmap
from dataclasses import replace

import pytest
import torch

from batchline_kernels.verification.cases import KERNELS
from support.kernel_checks import BACKENDS, case_for, device_of, every_backend, keys_of, run, verify

every_kernel = pytest.mark.parametrize("kernel", KERNELS)
paged_kernels = pytest.mark.parametrize("kernel", KERNELS[1:])


def untouched(elements, dtype, device):
    """On a CPU, pages that are mapped but never touched cost nothing."""
    if device != "cpu":
        return torch.empty(elements, dtype=dtype, device=device)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(
        -1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    )
    return torch.frombuffer(memory, dtype=dtype)


@every_backend
@paged_kernels
def test_block_id_131072_does_not_overflow(backend, kernel):
    small = case_for(backend, kernel, [16], [5], heads=8, kv_heads=8, dim=128)
    q, k_cache, v_cache, table, *rest = small.arguments
    k, v = (cache[keys_of(small)] for cache in (k_cache, v_cache))
    pool = untouched(131074 * 16 * 8 * 128, q.dtype, q.device.type).view(-1, 16, 8, 128)
    caches = (pool[:-1], pool[1:])  # block 131072 of each is 2^31 elements in
    BACKENDS[backend].write_kv(
        k, v, *caches, torch.arange(16, dtype=torch.int32, device=q.device) + 131072 * 16
    )
    large = replace(small, arguments=(q, *caches, torch.full_like(table, 131072), *rest))
    assert torch.equal(run(large, backend), verify(small, backend))


@every_backend
@every_kernel
@pytest.mark.parametrize("axis", [0, 1], ids=["token", "head"])
def test_an_offset_of_2_to_the_31_does_not_overflow(backend, kernel, axis):
    """Row 262144 at stride 8192 is this offset; so is row 2 at stride 2^30, which takes 3 rows to test."""
    small = case_for(backend, kernel, [1, 1, 1], heads=3, kv_heads=3)
    memory = untouched(2**31 + 4096, torch.float32, device_of(backend))
    strides = (2**30, 32, 1) if axis == 0 else (32, 2**30, 1)
    arguments = list(small.arguments)
    for index in range(3 if kernel == "ragged_prefill" else 1):
        arguments[index] = memory.as_strided((3, 3, 32), strides, 1024 * index).copy_(
            arguments[index]
        )
    assert torch.equal(
        run(replace(small, arguments=tuple(arguments)), backend), verify(small, backend)
    )


@every_backend
@paged_kernels
def test_one_key_with_nan_in_every_other_slot(backend, kernel):
    case = case_for(backend, kernel, [1], heads=2)
    torch.testing.assert_close(verify(case, backend), case.arguments[2][keys_of(case)])


@every_backend
@every_kernel
def test_nan_before_the_window_is_not_read(backend, kernel):
    case = case_for(backend, kernel, [32], [1], window=16)
    expected = verify(case, backend)
    for tensor in case.arguments[1:3]:
        tensor[tuple(index[:16] for index in keys_of(case))] = torch.nan
    assert torch.equal(run(case, backend), expected)


@every_backend
@every_kernel
def test_an_empty_sequence_gives_zeros(backend, kernel):
    splits = {"num_splits": 2} if kernel == "paged_decode" else {}
    out = verify(case_for(backend, kernel, [1, 0], [1, 1], **splits), backend)
    assert out[0].any() and not out[1].any()


@every_backend
@every_kernel
def test_an_empty_batch(backend, kernel):
    assert verify(case_for(backend, kernel, []), backend).shape == (0, 4, 32)


@every_backend
@pytest.mark.parametrize("kernel", KERNELS[:2])
@pytest.mark.parametrize("length", [32, 150])
def test_rows_whose_first_tile_is_wholly_masked(backend, kernel, length):
    case = case_for(backend, kernel, [length], heads=2, window=1)
    torch.testing.assert_close(verify(case, backend), case.arguments[2][keys_of(case)])


@every_backend
@every_kernel
@pytest.mark.parametrize(("score", "softcap"), [(-6e4, None), (6e4, None), (5000, 50.0)])
def test_an_extreme_score(backend, kernel, score, softcap):
    case = case_for(backend, kernel, [1], heads=2, scale=1.0, softcap=softcap)
    case.arguments[0].fill_(score / 32)
    case.arguments[1][keys_of(case)] = 1
    torch.testing.assert_close(run(case, backend), case.arguments[2][keys_of(case)])


@every_backend
@every_kernel
def test_a_window_of_two_attends_exactly_two_keys(backend, kernel):
    case = case_for(backend, kernel, [3], [1], window=2)
    case.arguments[0].zero_()
    case.arguments[2][keys_of(case)] = torch.tensor([100.0, 2, 4], device=device_of(backend))[
        :, None, None
    ]
    assert (run(case, backend) == 3).all()


@paged_kernels
def test_a_table_narrower_than_the_key_tile_is_not_overrun(kernel):
    case = case_for("triton", kernel, [16], [3])
    assert case.arguments[3].shape == (1, 1)
    verify(case)


@pytest.mark.parametrize("backend", ["triton", "cpu"])
@every_kernel
@pytest.mark.parametrize(
    "shape",
    [{"heads": ratio, "kv_heads": 1} for ratio in (32, 5, 7, 3, 71)]
    + [{"block_size": size} for size in (1, 24, 48)]
    + [{"dim": dim} for dim in (16, 80, 96, 256)],
    ids=str,
)
def test_awkward_shapes(backend, kernel, shape):
    verify(case_for(backend, kernel, [70, 5], [9, 5], **shape), backend)
