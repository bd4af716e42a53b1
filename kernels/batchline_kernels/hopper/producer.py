"""The producer warpgroup, which copies K and V into a ring of stages in shared memory.

Step i's stage holds key tile i and value tile i - 1, because a consumer multiplies by both at once.
So a program with n key tiles has n + 1 steps. Tiles are taken last first, so that the causal mask
is needed only at the start.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from batchline_kernels.gpu.attention.online_softmax import unsigned

# Gluon renames these from one release to the next.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

THREADS = gl.constexpr(128)  # of a warpgroup
CONSUMERS = gl.constexpr(2)


class Ring(NamedTuple):
    """The stages. Each has a barrier that says it is full, and one that says it has been read."""

    k: gl.shared_memory_descriptor  # [STAGES, BLOCK_N, HEAD_DIM]
    v: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # [STAGES, 1]
    empty: gl.shared_memory_descriptor


class KeyRange(NamedTuple):
    """A program's keys are [start, end). Step i's key tile begins at last_tile - i * BLOCK_N."""

    start: gl.tensor
    end: gl.tensor
    last_tile: gl.tensor
    tiles: gl.tensor  # at least one, even if there is no key


@gluon.constexpr_function
def shared_layout():
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.constexpr_function
def copy_layout(rows, head_dim):
    """Give each thread 16 bytes of several adjacent rows, which mostly share one block id."""
    across = head_dim // 8
    return gl.BlockedLayout([rows * across // 128, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, S: gl.constexpr):
    ring = Ring(
        k=gl.allocate_shared_memory(DTYPE, [STAGES, S.BLOCK_N, S.HEAD_DIM], shared_layout()),
        v=gl.allocate_shared_memory(DTYPE, [STAGES, S.BLOCK_N, S.HEAD_DIM], shared_layout()),
        full=make_barriers(STAGES, THREADS),
        empty=make_barriers(STAGES, CONSUMERS),
    )
    fence_async_shared()  # TMA must see the barriers as initialised
    return ring


@gluon.jit
def produce(ring, kv, descriptors, keys, S: gl.constexpr):
    STAGES: gl.constexpr = ring.k.shape[0]
    for step in range(keys.tiles + 1):
        stage = step % STAGES
        first_key = keys.last_tile - step * S.BLOCK_N
        first_value = first_key + S.BLOCK_N
        full = ring.full.index(stage)
        # A new barrier has ended the phase before its first, so every stage starts empty.
        mbarrier.wait(ring.empty.index(stage), (step // STAGES & 1) ^ 1)
        # TMA takes only whole tiles, since it would load slots outside the range, which may be NaN.
        is_whole = (first_key >= keys.start) & (first_value + S.BLOCK_N <= keys.end)
        if descriptors is not None and is_whole:
            mbarrier.expect(full, 4 * S.BLOCK_N * S.HEAD_DIM)  # in bytes; this is one arrival
            tma_load(descriptors[0], _corner(kv.k, kv, first_key, S), full, ring.k.index(stage))
            tma_load(descriptors[1], _corner(kv.v, kv, first_value, S), full, ring.v.index(stage))
            mbarrier.arrive(full, count=THREADS - 1)
        else:
            if step < keys.tiles:
                _copy(ring.k.index(stage), kv.k, kv, first_key, keys, S)
            if step > 0:
                _copy(ring.v.index(stage), kv.v, kv, first_value, keys, S)
            async_copy.mbarrier_arrive(full, increment_count=False)  # once its copies have landed


@gluon.jit
def _copy(target, x, kv, first_key, keys, S: gl.constexpr):
    """Start copying a tile of K or V with cp.async. A key outside the range becomes zeros."""
    LAYOUT: gl.constexpr = copy_layout(S.BLOCK_N, S.HEAD_DIM)
    index = gl.arange(0, S.BLOCK_N, gl.SliceLayout(1, LAYOUT))
    dim = gl.arange(0, S.HEAD_DIM, gl.SliceLayout(0, LAYOUT))
    head = x.data + kv.kv_head.to(gl.int64) * x.head_stride
    if S.BLOCK_SIZE == 0:
        first = head + (kv.k_start + first_key).to(gl.int64) * x.token_stride
        rows = first + index.to(gl.int64) * x.token_stride
    else:
        page = first_key // S.BLOCK_SIZE + index // S.BLOCK_SIZE
        needed = (page >= keys.start // S.BLOCK_SIZE) & (page * S.BLOCK_SIZE < keys.end)
        first = head + unsigned(gl.load(kv.table_row + page, mask=needed)) * x.block_stride
        if S.BLOCK_SIZE > S.BLOCK_N:
            first += (first_key % S.BLOCK_SIZE).to(gl.int64) * x.token_stride
        rows = first + (index % S.BLOCK_SIZE).to(gl.int64) * x.token_stride
    live = (index >= keys.start - first_key) & (index < keys.end - first_key)
    copy_async(target, rows[:, None] + dim[None, :], live[:, None])


@gluon.jit
def _corner(x, kv, first_key, S: gl.constexpr):
    """Return where a tile begins in its TMA descriptor, which has a row for each token slot."""
    if S.BLOCK_SIZE == 0:
        row = kv.k_start + first_key
    else:
        block = gl.load(kv.table_row + first_key // S.BLOCK_SIZE)
        row = block * S.BLOCK_SIZE + first_key % S.BLOCK_SIZE
    return row, kv.kv_head * x.head_stride
