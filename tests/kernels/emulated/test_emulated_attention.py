"""Our attention kernels from their PTX, in bfloat16 at head size 128."""

import pytest
import torch

import batchline_kernels
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.emulator.driver import counted_launches
from batchline_kernels.verification.tolerance import assert_matches
from evidence.sync_removal import remove_each

SHAPE = {"heads": 4, "kv_heads": 1, "dim": 128, "dtype": torch.bfloat16}


def verify(kernel, *lengths):
    case = make_case(kernel, *lengths, **SHAPE)
    with counted_launches() as launches:
        assert_matches(case, case.run(batchline_kernels))
    return case, launches


def test_a_split_decode_reads_its_keys_once_with_no_bank_conflict():
    case, launches = verify("paged_decode", [1100, 0, 70])
    assert [each.kernel for each in launches][1:] == ["paged_decode_kernel", "merge_splits_kernel"]
    assert 1 <= 32 * launches[1].sectors_loaded / case.minimum_bytes() < 1.05
    assert [each.wavefronts for each in launches] == [each.ideal_wavefronts for each in launches]


def test_a_latent_decode_reads_each_entry_once_as_key_and_value():
    shape = {"heads": 16, "dim": 576, "value_dim": 512, "dtype": torch.bfloat16}

    def loaded(kv_lens):
        case = make_case("latent_decode", kv_lens, **shape)
        with counted_launches() as launches:
            assert_matches(case, case.run(batchline_kernels))
        (counts,) = (each for each in launches if each.kernel == "latent_decode_kernel")
        return 32 * counts.sectors_loaded

    # The difference leaves out what the many idle programs read to learn that they are idle.
    added = loaded([510, 0, 70]) - loaded([10, 0, 70])
    assert 1 <= added / (500 * 576 * 2) < 1.1


def test_ragged_prefill():
    _, (counts,) = verify("ragged_prefill", [530, 1, 40], [33, 1, 40])
    assert counts.wavefronts == counts.ideal_wavefronts


def test_chunked_prefill_with_tiles_of_each_size():
    verify("chunked_prefill", [250, 200, 140], [33, 7, 3])


@pytest.mark.skipif(emulated_arch() != "sm_90", reason="it needs wgmma")
def test_each_kind_of_missing_wait_in_prefill_is_caught():
    case = make_case("ragged_prefill", [300], [32], **SHAPE)
    removals = remove_each("ragged_prefill_kernel", lambda: case.run(batchline_kernels))
    faults = "\n".join(each.fault or "" for each in removals)
    assert "an asynchronous access may be unfinished" in faults
    assert "a register of wgmma" in faults
    for lacking in ("barrier", "fence.proxy.async", "wgmma.fence"):
        assert f"no {lacking}" in faults
