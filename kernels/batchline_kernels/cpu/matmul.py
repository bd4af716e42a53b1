"""A matmul over packed weights, for a decode step's few rows as much as for a prompt.

Sums are float32, and no row's result depends on the other rows. The weights are cut into K blocks
of inputs and panels of BLOCK_N outputs. x is first staged: cut into the same K blocks, with its
rows a constant distance apart. Each task then reads a straight run of panels. While tiles of up to
BLOCK_M rows pass over one, they prefetch the next.

A step of the inner loop takes one 32-bit word from each row, and BLOCK_N weights. What those are
depends on the weights' type:

    float32, float16    a float32, and BLOCK_N weights in order
    bfloat16            a float32, and BLOCK_N / 2 pairs of outputs j and j + BLOCK_N / 2, which a
                        shift and a mask widen
    int32               two bfloat16 inputs, and BLOCK_N pairs of weights for them

That loop is written as LLVM code, once for each number of rows, so that no row's sums are wasted.
"""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchline_kernels.cpu.elements import FLOAT, INT, WORD, element_bytes, emit_call, integers
from batchline_kernels.cpu.kernel import Kernel, helper, inlined, task_range
from batchline_kernels.cpu.machine import HAS_AVX512, HAS_BFLOAT16_DOT, LANES, LINE_BYTES
from batchline_kernels.cpu.pointers import view
from batchline_kernels.cpu.simd import (
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)

BLOCK_N = 2 * LANES
BLOCK_M = 14 if HAS_AVX512 else 6  # two registers each, which leaves four
BLOCK_K = 768  # the most steps in a K block
ROW_STRIDE = BLOCK_K + 16  # an odd number of cache lines, so that x's rows share no cache set
STREAMS = 8  # memory serves several runs at once faster than one
BAND_ROWS = 10 * BLOCK_M  # one K block of these rows stays in the L2 cache
# A thread's share is cut at these sixteenths, so that one on a faster core can take over the small
# last parts. Not for few rows: those wait for memory, and each part starts with nothing prefetched.
CUTS = (0, 12, 14, 15, 16)
PARTS = len(CUTS) - 1
FEW_ROWS = 8
READ_COST = 4  # reading a panel from memory takes about as long as multiplying this many rows


@Kernel
def stage_rows(a, task, tasks, scratch):
    """Copy x into `staged`, which is (K blocks, rows, ROW_STRIDE) words, padded with zeros."""
    for row in task_range(a.rows, task, tasks):
        _stage_row(a, a.staged + row * ROW_STRIDE, a.rows, a.x + row * a.x_stride)


@helper
def _stage_row(a, staged, staged_rows, x):
    for k_block in range(a.k_blocks):
        first = k_block * a.block_inputs
        count = min(a.block_inputs, a.inputs - first)
        source = x + first
        wide = staged + k_block * staged_rows * ROW_STRIDE
        if a.to_bfloat16:
            narrow = view(wide, "bfloat16")
            for i in range(count):
                narrow[i] = source[i]
            for i in range(count, a.block_inputs):
                narrow[i] = 0
        else:
            for i in range(count):
                wide[i] = source[i]
            for i in range(count, a.block_inputs):
                wide[i] = 0


@Kernel
def multiply_panels(a, task, tasks, scratch):
    """Compute out = staged @ weights + bias, where out is float32 (rows, panels * BLOCK_N)."""
    bands = (a.rows + BAND_ROWS - 1) // BAND_ROWS
    own = _own_share(bands * a.panels, a.rows, task, tasks)  # of the (band, panel) pairs
    for band in range(bands):
        panels = range(
            max(own.start - band * a.panels, 0), min(own.stop - band * a.panels, a.panels)
        )
        rows = task_range(a.rows, band, bands)
        out = a.out + rows.start * a.panels * BLOCK_N
        staged = a.staged + rows.start * ROW_STRIDE
        _multiply_band(a, out, staged, a.rows, rows.stop - rows.start, 0, panels)


@Kernel
def multiply_groups(a, task, tasks, scratch):
    """Compute `layer_reference.grouped_matmul`, and read no matrix whose group is empty.

    The panels of all groups are laid end to end, each as long as its cost, and a task has an equal
    stretch of them. It gathers a band of a group's rows, multiplies it and scatters the products.
    """
    all_cost = 0
    for group in range(a.groups):
        all_cost += _panel_cost(a, group) * a.panels
    own = task_range(all_cost, task, tasks)
    past = 0
    for group in range(a.groups):
        cost = _panel_cost(a, group)
        first = past
        past += cost * a.panels
        if cost == 0 or past <= own.start or first >= own.stop:
            continue
        panels = range(max(own.start - first, 0) // cost, (min(own.stop, past) - first) // cost)
        count = a.offsets[group + 1] - a.offsets[group]
        bands = (count + BAND_ROWS - 1) // BAND_ROWS
        for band in range(bands):
            rows = task_range(count, band, bands)
            pairs = a.pairs + (a.offsets[group] + rows.start)
            _multiply_pairs(a, pairs, rows.stop - rows.start, group, panels, scratch)


@inlined
def _panel_cost(a, group):
    rows = a.offsets[group + 1] - a.offsets[group]
    return rows + READ_COST if rows else 0


@inlined
def _multiply_pairs(a, pairs, rows, group, panels, scratch):
    products = scratch + a.k_blocks * rows * ROW_STRIDE  # after the staged rows
    for row in range(rows):
        x = a.x + pairs[row] // a.pairs_per_row * a.inputs
        _stage_row(a, scratch + row * ROW_STRIDE, rows, x)
    _multiply_band(a, products, scratch, rows, rows, group, panels)
    first = panels.start * BLOCK_N
    for row in range(rows):
        out = a.out + (pairs[row] * a.out_stride + first)
        own = products + (row * a.panels * BLOCK_N + first)
        for i in range(min(panels.stop * BLOCK_N, a.outputs) - first):
            out[i] = own[i]


@inlined
def _multiply_band(a, out, staged, staged_rows, rows, group, panels):
    """Multiply up to BAND_ROWS of the staged rows by a range of one matrix's panels."""
    outputs = a.panels * BLOCK_N
    tiles = (rows + BLOCK_M - 1) // BLOCK_M
    for k_block in range(a.k_blocks):
        first_panel = (group * a.k_blocks + k_block) * a.panels
        for panel in panels:
            for tile in range(tiles):
                within = task_range(rows, tile, tiles)
                own = out + (within.start * outputs + panel * BLOCK_N)
                multiply_tile(
                    own,
                    outputs,
                    own if k_block else a.bias + (group * outputs + panel * BLOCK_N),
                    outputs if k_block else 0,
                    staged + (k_block * staged_rows + within.start) * ROW_STRIDE,
                    within.stop - within.start,
                    a.weights + (first_panel + panel) * a.steps * BLOCK_N,
                    a.steps,
                    tile,
                    tiles,
                )


@inlined
def _own_share(count, rows, task, tasks):
    """Return a task's range, which is one of the PARTS parts of a thread's share."""
    threads = tasks // PARTS
    whole = task_range(count, task % threads, threads)
    part = task // threads
    if rows <= FEW_ROWS:
        return range(0) if part else whole
    size = whole.stop - whole.start
    return range(whole.start + size * CUTS[part] // 16, whole.start + size * CUTS[part + 1] // 16)


@intrinsic
def multiply_tile(_, out, out_stride, addend, addend_stride, x, rows, weights, steps, tile, tiles):
    """Compute out = addend + x @ weights, and prefetch this tile's share of the next panel."""

    def emit(context, builder, signature, arguments):
        out, out_stride, addend, addend_stride, x, rows, panel, steps, tile, tiles = arguments
        end = builder.append_basic_block("tile_end")
        choice = builder.switch(rows, end)
        for height in range(1, BLOCK_M + 1):
            case = builder.append_basic_block(f"tile_of_{height}")
            choice.add_case(height, case)
            builder.position_at_end(case)
            for row, half in product(range(height), range(2)):  # long before they are written
                emit_prefetch(builder, _address(builder, out, out_stride, row, half))
            acc = _emit_sums(builder, weights.element, height, x, panel, steps, tile, tiles)
            for row, halves in enumerate(acc):
                for half, total in enumerate(halves):
                    source = _address(builder, addend, addend_stride, row, half)
                    added = builder.fadd(emit_load(builder, "float32", source, LANES), total)
                    emit_store(builder, _address(builder, out, out_stride, row, half), added)
            builder.branch(end)
        builder.position_at_end(end)

    number = types.intp
    return types.none(out, number, addend, number, x, number, weights, *[number] * 3), emit


def _address(builder, first, stride, row, half):
    return builder.gep(first, [builder.add(builder.mul(stride, WORD(row)), WORD(half * LANES))])


def _emit_sums(builder, element, height, x, panel, steps, tile, tiles):
    """Emit the loop over a K block, and return two vectors of sums for each row."""
    zero = ir.VectorType(FLOAT, LANES)(None)
    acc = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(height)]
    add = _emit_dot if element == "int32" else emit_multiply_add
    prefetch = _prefetcher(builder, element, panel, steps, tile, tiles)
    with cgutils.for_range(builder, steps) as loop:
        prefetch(loop.index)
        step = builder.gep(panel, [builder.mul(loop.index, WORD(BLOCK_N))])
        weights = _emit_weights(builder, element, step)
        for row, halves in enumerate(acc):
            word = builder.load(builder.gep(x, [builder.add(loop.index, WORD(row * ROW_STRIDE))]))
            spread = emit_splat(builder, word, LANES)
            for total, half in zip(halves, weights, strict=True):
                builder.store(add(builder, half, spread, builder.load(total)), total)
    return [[builder.load(total) for total in halves] for halves in acc]


def _prefetcher(builder, element, panel, steps, tile, tiles):
    """Return a function that prefetches the next panel, as STREAMS runs that advance together."""
    step_bytes = BLOCK_N * element_bytes(element)
    panel_bytes = builder.mul(steps, WORD(step_bytes))
    run_bytes = builder.udiv(panel_bytes, WORD(STREAMS))
    advance = builder.udiv(builder.add(tiles, WORD(step_bytes - 1)), tiles)
    earlier_tiles = builder.udiv(builder.mul(run_bytes, tile), tiles)
    this_panel = builder.bitcast(panel, cgutils.voidptr_t)
    start = builder.gep(this_panel, [builder.add(panel_bytes, earlier_tiles)])

    def prefetch(step):
        run = builder.mul(builder.urem(step, WORD(STREAMS)), run_bytes)
        within = builder.mul(builder.udiv(step, WORD(STREAMS)), advance)
        first = builder.gep(start, [builder.add(run, within)])
        for offset in range(0, step_bytes, LINE_BYTES):
            emit_prefetch(builder, builder.gep(first, [WORD(offset)]))

    return prefetch


def _emit_weights(builder, element, step):
    if element == "bfloat16":
        return _emit_unpair(builder, emit_load(builder, "int32", step, LANES))
    halves = (step, builder.gep(step, [WORD(LANES)]))
    return [emit_load(builder, element, half, LANES) for half in halves]


def _emit_unpair(builder, pairs):
    """Return each lane's first bfloat16, and its second, as two float32 vectors."""
    first = builder.shl(pairs, integers(16, pairs))
    second = builder.and_(pairs, integers(-1 << 16, pairs))
    return [builder.bitcast(bits, ir.VectorType(FLOAT, LANES)) for bits in (first, second)]


def _emit_dot(builder, weights, inputs, acc):
    """Emit VDPBF16PS, or on a CPU without it, as in tests, the multiply-adds that define it.

    The instruction also takes subnormal numbers for zeros.
    """
    inputs = builder.bitcast(inputs, ir.VectorType(INT, LANES))
    if HAS_BFLOAT16_DOT:
        return emit_call(
            builder, "llvm.x86.avx512bf16.dpbf16ps.512", acc.type, [acc, weights, inputs]
        )
    first_weight, second_weight = _emit_unpair(builder, weights)
    first_input, second_input = _emit_unpair(builder, inputs)
    acc = emit_multiply_add(builder, second_weight, second_input, acc)
    return emit_multiply_add(builder, first_weight, first_input, acc)
