"""Plain matrix multiplies, one for each way that Ampere and Hopper feed their tensor cores."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

# Gluon renames these from one release to the next.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

TILE = gl.constexpr(64)
STAGES = gl.constexpr(2)


@triton.jit
def pointer_kernel(
    a, b, c, depth, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    acc = tl.zeros((M, N), c.dtype.element_ty)
    for first in range(0, depth, K):
        k = first + tl.arange(0, K)
        left = tl.load(a + rows * a_strides[0] + k[None, :] * a_strides[1])
        right = tl.load(b + k[:, None] * b_strides[0] + columns * b_strides[1])
        acc = tl.dot(left, right, acc, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * N + columns, acc)


def by_pointers(a, b, rows=64, step=32, warps=4):
    c = a.new_empty(len(a), b.shape[1], dtype=torch.int32 if a.dtype == torch.int8 else torch.float)
    sizes = {"M": rows, "N": b.shape[1], "K": step}
    grid = (len(a) // rows,)
    pointer_kernel[grid](a, b, c, len(b), a.stride(), b.stride(), **sizes, num_warps=warps)
    return c


@triton.jit
def split_k_kernel(a, b, c, depth, SIDE: tl.constexpr):
    side = tl.arange(0, SIDE)
    k = tl.program_id(0) * SIDE + side
    left = tl.load(a + side[:, None] * depth + k[None, :])
    right = tl.load(b + k[:, None] * SIDE + side[None, :])
    tl.atomic_add(c + side[:, None] * SIDE + side[None, :], tl.dot(left, right))


def by_atomics(a, b):
    c = torch.zeros(len(a), len(a))
    split_k_kernel[(len(b) // len(a),)](a, b, c, len(b), SIDE=len(a))
    return c


@triton.jit
def _described_product(a, b, c, depth):
    row = tl.program_id(0) * TILE
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, TILE):
        acc = tl.dot(a.load([row, k]), b.load([k, 0]), acc)
    c.store([row, 0], acc)


def by_host_descriptors(a, b):
    """Multiply any sizes up to 64 columns. TMA reads zeros outside, and stores nothing there."""
    c = torch.empty(len(a), b.shape[1])
    described = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, c)]
    _described_product[(triton.cdiv(len(a), 64),)](*described, len(b))
    return c


@triton.jit
def device_descriptor_kernel(a, b, c, rows, columns, depth):
    _described_product(
        tl.make_tensor_descriptor(a, [rows, depth], [depth, 1], [TILE, TILE]),
        tl.make_tensor_descriptor(b, [depth, columns], [columns, 1], [TILE, TILE]),
        tl.make_tensor_descriptor(c, [rows, columns], [columns, 1], [TILE, TILE]),
        depth,
    )


def by_device_descriptors(a, b):
    c = torch.empty(len(a), b.shape[1])
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
    device_descriptor_kernel[(triton.cdiv(len(a), 64),)](a, b, c, *c.shape, len(b))
    return c


@gluon.jit
def _produce_by_tma(a, b, left, right, full, empty, depth):
    for step in range(depth // TILE):
        stage = step % STAGES
        mbarrier.wait(empty.index(stage), (step // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        tma_load(a, [0, step * TILE], full.index(stage), left.index(stage))
        tma_load(b, [step * TILE, 0], full.index(stage), right.index(stage))


@gluon.jit
def _produce_by_copies(a, b, left, right, full, empty, depth):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, TILE, gl.SliceLayout(0, layout))[None, :]
    for step in range(depth // TILE):
        stage = step % STAGES
        mbarrier.wait(empty.index(stage), (step // STAGES & 1) ^ 1)
        copy_async(left.index(stage), a + rows * depth + step * TILE + columns)
        copy_async(right.index(stage), b + (step * TILE + rows) * TILE + columns)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _produce(a, b, left, right, full, empty, depth, BY_TMA: gl.constexpr):
    if BY_TMA:
        _produce_by_tma(a, b, left, right, full, empty, depth)
    else:
        _produce_by_copies(a, b, left, right, full, empty, depth)


@gluon.jit
def _consume(c, left, right, full, empty, depth):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    acc = gl.zeros((TILE, TILE), gl.float32, layout)
    for step in range(depth // TILE):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        hopper.fence_async_shared()
        product = hopper.warpgroup_mma(left.index(stage), right.index(stage), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[product])
        barrier()
        mbarrier.arrive(empty.index(stage))
    staged = gl.allocate_shared_memory(gl.float32, [TILE, TILE], c.layout, acc)
    hopper.fence_async_shared()
    tma_store(c, [0, 0], staged)
    tma.store_wait(0)


@gluon.jit
def specialised_kernel(a, b, c, depth, BY_TMA: gl.constexpr, ARRIVALS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    left = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, TILE], layout)
    right = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, TILE], layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [
            (_consume, (c, left, right, full, empty, depth)),
            (_produce, (a, b, left, right, full, empty, depth, BY_TMA)),
        ],
        [4],
        [40],
    )


def by_specialised_warps(a, b, producer="tma", arrivals=None):
    """Multiply bfloat16 to 64 x 64, with one warpgroup that loads and another that multiplies."""
    c = torch.empty(64, 64)
    out = GluonDescriptor.from_tensor(c, [64, 64], gl.NVMMASharedLayout(128, 32))
    if producer == "tma":
        layout = gl.NVMMASharedLayout(128, 16)
        operands = [GluonDescriptor.from_tensor(x, [64, 64], layout) for x in (a, b)]
        specialised_kernel[(1,)](*operands, out, len(b), True, arrivals or 1)
    else:
        specialised_kernel[(1,)](a, b, out, len(b), False, arrivals or 128)
    return c
