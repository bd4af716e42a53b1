"""A consumer warpgroup, which runs the online softmax for 64 of a tile's 128 rows.

The tensor cores are kept busy in FlashAttention-3's two ways. Within a consumer, the softmax of key
tile i runs while they multiply tile i - 1's weights by its values. And the two consumers take turns
to start their products, so that one's softmax also runs under the other's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from batchline_kernels.gpu.attention.launch import live_rows, locate, output_row, unpack_rows
from batchline_kernels.gpu.attention.online_softmax import (
    LOG2_E,
    hide_unseen,
    tile_positions,
    visible_keys,
)
from batchline_kernels.gpu.attention.split_kv import partial_row
from batchline_kernels.hopper.producer import barrier, copy_async, copy_layout

ROWS = gl.constexpr(64)  # of a consumer, and of Hopper's matrix instruction


class Consumer(NamedTuple):
    """What stays the same through a consumer's loop."""

    q: gl.shared_memory_descriptor  # [ROWS, HEAD_DIM]
    position: gl.tensor  # [ROWS]
    turn: gl.shared_memory_descriptor  # the barrier that lets it start its products
    others_turn: gl.shared_memory_descriptor


class Softmax(NamedTuple):
    """The running softmax, and the newest tile's weights, whose values are not yet in `acc`."""

    p: gl.tensor  # [ROWS, BLOCK_N], in 16 bits
    acc: gl.tensor  # [ROWS, HEAD_DIM]
    row_max: gl.tensor  # [ROWS], in log2 units
    row_sum: gl.tensor  # [ROWS]


@gluon.constexpr_function
def mma_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def consume(INDEX: gl.constexpr, ring, q_tiles, turns, work, keys, scoring, S: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(S.BLOCK_N))
    _, token, head, _ = _rows(INDEX, work, BY_ROW, S)
    position = work.kv_len - work.tile.q_len + token
    me = Consumer(q_tiles.index(INDEX), position, turns.index(INDEX), turns.index(1 - INDEX))
    _load_queries(me.q, INDEX, work, S)

    row_max = gl.full([ROWS], float("-inf"), gl.float32, BY_ROW)
    if scoring.sinks is not None:  # a sink is a first key of weight 1, in the first split alone
        sink = gl.load(scoring.sinks + head) * LOG2_E
        row_max = gl.where(work.split.split_idx == 0, sink, row_max)
    row_sum = gl.full([ROWS], 1.0, gl.float32, BY_ROW)  # without a sink, a key rescales it to 0

    # The first step has only keys.
    _wait_until_full(ring, 0)
    _wait_for_turn(me, 0)
    scores = _start_scores(me, ring, 0, S)
    _pass_turn(me)
    scores = warpgroup_mma_wait(0, deps=[scores])
    _release(ring, 0)
    scores = _mask(scores, me, 0, keys, scoring, S)
    p, _, row_max, row_sum = _softmax(scores, row_max, row_sum, scoring, MASKED=True)
    acc = gl.full([ROWS, S.HEAD_DIM], 0.0, gl.float32, mma_layout(S.HEAD_DIM))
    state = Softmax(_as_operand(p, me.q.dtype, S), acc, row_max, row_sum)
    _wait_until_full(ring, 1)

    clear_start, clear_end = _clear_steps(work, keys, scoring, S)
    for step in range(1, clear_start):  # the rest of the diagonal
        state = _step(state, me, ring, step, keys, scoring, MASKED=True, S=S)
    for step in range(clear_start, clear_end):
        state = _step(state, me, ring, step, keys, scoring, MASKED=False, S=S)
    if scoring.window is not None:
        for step in range(clear_end, keys.tiles):  # the window's edge
            state = _step(state, me, ring, step, keys, scoring, MASKED=True, S=S)

    # The last step has only values.
    _wait_for_turn(me, keys.tiles)
    acc = _start_values(state, ring, keys.tiles)
    _pass_turn(me)
    acc, _ = warpgroup_mma_wait(0, deps=[acc, state.p])

    # A row that saw nothing gives zeros and an LSE of -inf.
    row_sum = gl.where(state.row_sum == 0, 1.0, state.row_sum)
    lse = (state.row_max + gl.log2(row_sum)) / LOG2_E
    _store(_scale_rows(acc, 1 / row_sum), lse, me.q, INDEX, work, S)


@gluon.jit
def _step(state, me, ring, step, keys, scoring, MASKED: gl.constexpr, S: gl.constexpr):
    """Score this step's keys, and add the previous step's values. Its stage is already full."""
    _wait_for_turn(me, step)
    scores = _start_scores(me, ring, step, S)
    acc = _start_values(state, ring, step)
    _pass_turn(me)

    scores = warpgroup_mma_wait(1, deps=[scores])  # the product with the values goes on
    if MASKED:
        scores = _mask(scores, me, step, keys, scoring, S)
    p, rescale, row_max, row_sum = _softmax(scores, state.row_max, state.row_sum, scoring, MASKED)

    # This wait must stay here. Without it, ptxas moves the next one ahead of the exponentials.
    _wait_until_full(ring, step + 1)
    acc, _ = warpgroup_mma_wait(0, deps=[acc, state.p])
    _release(ring, step)
    return Softmax(_as_operand(p, me.q.dtype, S), _scale_rows(acc, rescale), row_max, row_sum)


@gluon.jit
def _softmax(scores, row_max, row_sum, scoring, MASKED: gl.constexpr):
    """Return a tile's weights, the factor for the earlier ones, and the new maximum and sum."""
    scale_log2 = scoring.scale * LOG2_E
    new_max = gl.maximum(row_max, gl.max(scores, axis=1) * scale_log2)
    shift = new_max
    if MASKED:  # a row that has seen no key yet would compute -inf - -inf
        shift = gl.where(new_max == float("-inf"), 0.0, new_max)
    p = gl.exp2(scores * scale_log2 - shift[:, None])
    rescale = gl.exp2(row_max - shift)
    return p, rescale, new_max, row_sum * rescale + gl.sum(p, axis=1)


@gluon.jit
def _clear_steps(work, keys, scoring, S: gl.constexpr):
    """Return the range of steps, after the first, whose key tiles every row sees whole."""
    first_position, last_position = tile_positions(work.tile, work.kv_len, S)
    all_start, _ = visible_keys(last_position, keys.start, keys.end, scoring)
    _, all_end = visible_keys(first_position, keys.start, keys.end, scoring)
    tiles_end = keys.last_tile + S.BLOCK_N
    start = gl.minimum(gl.maximum(gl.cdiv(tiles_end - all_end, S.BLOCK_N), 1), keys.tiles)
    return start, gl.maximum((tiles_end - all_start) // S.BLOCK_N, start)


@gluon.jit
def _mask(scores, me, step, keys, scoring, S: gl.constexpr):
    """Hide the keys that a row does not see. Counting from the tile's first key is cheaper."""
    index = gl.arange(0, S.BLOCK_N, gl.SliceLayout(0, mma_layout(S.BLOCK_N)))
    first = keys.last_tile - step * S.BLOCK_N
    start, end = keys.start - first, keys.end - first
    return hide_unseen(scores, me.position - first, index, start, end, scoring)


@gluon.jit
def _start_scores(me, ring, step, S: gl.constexpr):
    k = ring.k.index(step % ring.k.shape[0])
    unused = gl.full([ROWS, S.BLOCK_N], 0.0, gl.float32, mma_layout(S.BLOCK_N))
    return warpgroup_mma(me.q, k.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(state, ring, step):
    return warpgroup_mma(state.p, ring.v.index(step % ring.v.shape[0]), state.acc, is_async=True)


@gluon.jit
def _wait_until_full(ring, step):
    STAGES: gl.constexpr = ring.k.shape[0]
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)


@gluon.jit
def _release(ring, step):
    barrier()  # one thread arrives for all, so all must have finished reading
    mbarrier.arrive(ring.empty.index(step % ring.k.shape[0]))


@gluon.jit
def _wait_for_turn(me, step):
    fence_async_shared()  # the tensor cores must see what cp.async wrote
    mbarrier.wait(me.turn, step & 1)


@gluon.jit
def _pass_turn(me):
    barrier()  # a warp that had yet to see this turn would miss it, once the next one came
    mbarrier.arrive(me.others_turn)


@gluon.jit
def _as_operand(p, DTYPE: gl.constexpr, S: gl.constexpr):
    """Round the weights for their product with the values. They stay in their registers."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(S.HEAD_DIM), k_width=2)
    p = gl.convert_layout(p.to(DTYPE), LAYOUT, assert_trivial=True)
    # Nothing is left to wait for, but this stops LLVM from spending 64 instructions on repacking.
    return warpgroup_mma_wait(0, deps=[p])


@gluon.jit
def _scale_rows(acc, factor):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc * gl.convert_layout(factor, BY_ROW, assert_trivial=True)[:, None]


@gluon.jit
def _rows(INDEX: gl.constexpr, work, LAYOUT: gl.constexpr, S: gl.constexpr):
    """Return a consumer's rows within the tile, their tokens and heads, and which are live."""
    row = INDEX * ROWS + gl.arange(0, ROWS, LAYOUT)
    token, head = unpack_rows(work.tile.first_row + row, work.kv_head, S)
    return row, token, head, row < live_rows(work.tile, S)


@gluon.jit
def _load_queries(target, INDEX: gl.constexpr, work, S: gl.constexpr):
    LAYOUT: gl.constexpr = copy_layout(ROWS, S.HEAD_DIM)
    _, token, head, live = _rows(INDEX, work, gl.SliceLayout(1, LAYOUT), S)
    starts = locate(work.q, block=None, token=work.tile.q_start + token, head=head)
    dim = gl.arange(0, S.HEAD_DIM, gl.SliceLayout(0, LAYOUT))
    copy_async(target, starts[:, None] + dim[None, :], live[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()


@gluon.jit
def _store(out, lse, scratch, INDEX: gl.constexpr, work, S: gl.constexpr):
    """Store the result in the output if it is its tile's only one, and otherwise for the merge."""
    LAYOUT: gl.constexpr = copy_layout(ROWS, S.HEAD_DIM)
    scratch.store(out.to(scratch.dtype))  # so that each thread can store 16 bytes at a time
    barrier()
    out = scratch.load(LAYOUT)
    is_whole = work.split.num_splits == 1
    row, token, head, live = _rows(INDEX, work, gl.SliceLayout(1, LAYOUT), S)
    dim = gl.arange(0, S.HEAD_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    if is_whole:
        stored = output_row(work.tile.q_start + token, head, S)
        gl.store(work.out + stored[:, None] * S.HEAD_DIM + dim, out, live[:, None])
    elif work.plan is not None:
        stored = partial_row(work.plan, work.split.number, work.kv_head, row, S)
        gl.store(work.plan.partial_out + stored[:, None] * S.HEAD_DIM + dim, out, live[:, None])

    BY_ROW: gl.constexpr = lse.type.layout
    row, token, head, live = _rows(INDEX, work, BY_ROW, S)
    if work.lse is not None:
        gl.store(work.lse + output_row(work.tile.q_start + token, head, S), lse, live & is_whole)
    if work.plan is not None:
        stored = partial_row(work.plan, work.split.number, work.kv_head, row, S)
        gl.store(work.plan.partial_lse + stored, lse, live & ~is_whole)
