"""Plants one fault of each kind. Its message must name the line marked with that test's tag."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.verification.emulator.ptx import KernelFault, Unsupported
from evidence.sync_removal import remove_each
from support import matmuls

on_hopper = pytest.mark.skipif(emulated_arch() != "sm_90", reason="it needs Hopper")
LINES = Path(__file__).read_text().splitlines()


@contextmanager
def fault(message, *tags):
    with pytest.raises(KernelFault, match=message) as caught:
        yield
    for tag in tags:
        (number,) = (at for at, line in enumerate(LINES, 1) if line.endswith(f"  # {tag}"))
        assert f"{Path(__file__).name}:{number}" in str(caught.value)


@triton.jit(do_not_specialize=["first"])
def copy_kernel(out, x, first, HINT: tl.constexpr):
    index = tl.arange(0, 512)
    values = tl.load(x + tl.multiple_of(first + tl.program_id(1), HINT) + index)  # load
    tl.store(out + index, values)  # store


def test_a_false_hint_misaligns_a_load():
    out, x = torch.zeros(512), torch.arange(1024.0)
    copy_kernel[(1,)](out, x, 3, HINT=1)
    assert torch.equal(out, x[3:515])
    with fault("misaligned", "load"):
        copy_kernel[(1,)](out, x, 3, HINT=4)


@pytest.mark.parametrize("first", [-1, 1])
def test_a_load_that_strays_into_the_next_tensor(first):
    before, x, after = torch.zeros(3, 512)
    with fault("outside its tensor.* of `x`", "load"):
        copy_kernel[(1,)](before if first < 0 else after, x, first, HINT=1)


def test_a_store_into_the_gaps_of_a_view():
    whole = torch.zeros(16, 64)
    with fault("outside its tensor.* of `out`", "store"):
        copy_kernel[(1,)](whole[:, :60], torch.ones(512), 0, HINT=1)
    assert not whole.any()


def test_two_programs_store_to_one_address():
    with fault("race between programs", "store"):
        copy_kernel[(2,)](torch.zeros(512), torch.ones(512), 0, HINT=1)


@triton.jit
def reverse_kernel(out, scratch, SIZE: tl.constexpr, BARRIER: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(scratch + index, index)  # first
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + index, tl.load(scratch + SIZE - 1 - index))  # then


@pytest.mark.parametrize("warps", [1, 4])
def test_threads_pass_values_through_global_memory_with_no_barrier(warps):
    out, scratch = torch.zeros(2, 32 * warps, dtype=torch.int32)
    reverse_kernel[(1,)](out, scratch, len(out), BARRIER=True, num_warps=warps)
    assert out.tolist() == list(reversed(range(len(out))))
    with fault("race: no barrier", "first", "then"):
        reverse_kernel[(1,)](out, scratch, len(out), BARRIER=False, num_warps=warps)


@triton.jit
def scatter_kernel(out):
    index = tl.arange(0, 128)
    tl.store(out + index % 64, index)  # scatter


def test_one_store_gives_an_address_two_values():
    with fault("race: two threads", "scatter"):
        scatter_kernel[(1,)](torch.zeros(64, dtype=torch.int32))


@triton.jit
def count_kernel(total, lock, LOCKS: tl.constexpr):
    if LOCKS:
        while tl.atomic_cas(lock, 0, 1) == 1:  # spin
            pass
    counted = tl.load(total) + 1  # count
    tl.debug_barrier()
    tl.store(total, counted)
    if LOCKS:
        tl.atomic_xchg(lock, 0)


def test_a_lock_orders_programs_unless_it_is_never_free():
    total, lock = (torch.zeros(1, dtype=torch.int32) for _ in range(2))
    count_kernel[(5,)](total, lock, LOCKS=True)
    assert total == 5
    with fault("race between programs", "count"):
        count_kernel[(5,)](total, lock, LOCKS=False)
    with fault("deadlock", "spin"):
        count_kernel[(1,)](total, lock + 1, LOCKS=True)


@triton.jit
def zero_and_add_kernel(total):
    if tl.program_id(0) == 0:
        tl.store(total, 0)  # zero
    tl.atomic_add(total, 1)  # add


def test_an_atomic_races_with_another_programs_store():
    with fault("race between programs", "zero", "add"):
        zero_and_add_kernel[(3,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def poll_kernel(out, flag):
    tl.store(out + tl.program_id(0), tl.load(flag, volatile=True) + tl.load(flag))


def test_reads_do_not_race_with_each_other():
    out = torch.zeros(3)
    poll_kernel[(3,)](out, torch.ones(1))
    assert out.tolist() == [2, 2, 2]


@gluon.jit
def stale_kernel(out):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    index = gl.arange(0, 128, layout)
    buffers = gl.allocate_shared_memory(gl.int32, [2, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers.index(0).store(index)
    gl.store(out + index, buffers.index(gl.program_id(0)).load(layout))  # stale


def test_a_read_of_shared_memory_that_only_an_earlier_program_wrote():
    out = torch.zeros(128, dtype=torch.int32)
    stale_kernel[(1,)](out)
    with fault(r"program \(1, 0, 0\): unwritten shared memory", "stale"):
        stale_kernel[(2,)](out)


def ones():
    return torch.ones(64, 448, dtype=torch.bfloat16), torch.ones(448, 64, dtype=torch.bfloat16)


@on_hopper
def test_an_mbarrier_that_expects_an_arrival_too_many():
    with fault(r"(?s)deadlock.*128 threads wait in mbarrier.try_wait\S* at matmuls.py:\d+"):
        matmuls.by_specialised_warps(*ones(), arrivals=2)


@on_hopper
@pytest.mark.parametrize("producer", ["tma", "cp.async"])
def test_every_wait_of_a_gluon_pipeline_is_needed(producer):
    removals = remove_each(
        "specialised_kernel", lambda: matmuls.by_specialised_warps(*ones(), producer)
    )
    faults = [each for each in removals if "wait" in each.instruction.opcode]
    assert len(faults) == 4  # for a full stage, an empty one, the product and the store
    assert all(each.fault and "matmuls.py:" in each.fault for each in faults)
    (product,) = (each for each in faults if each.instruction.opcode.startswith("wgmma"))
    assert "used before its wait" in product.fault


def test_a_kernel_that_overfills_shared_memory_is_refused_as_on_a_gpu():
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        matmuls.by_pointers(
            *(torch.ones(size).half() for size in ((64, 1024), (1024, 64))), step=512
        )


@on_hopper
def test_clusters_are_refused():
    with pytest.raises(Unsupported, match="clusters"):
        copy_kernel[(1,)](torch.zeros(512), torch.ones(512), 0, HINT=1, num_ctas=2)
