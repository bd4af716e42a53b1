"""Register blocks: a few vectors of sums as one value, which Numba's vectoriser cannot arrange."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from batchline_kernels.cpu.elements import FLOAT, WORD, element_bytes
from batchline_kernels.cpu.machine import LINE_BYTES
from batchline_kernels.cpu.simd import (
    INTO_L1,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
)


class Block(types.Type):  # type: ignore[misc]
    def __init__(self, rows: int, lanes: int) -> None:
        self.rows = rows
        self.lanes = lanes
        super().__init__(name=f"float32x{rows}x{lanes}")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, block):
        super().__init__(
            manager, block, ir.ArrayType(ir.VectorType(FLOAT, block.lanes), block.rows)
        )


def _rows_of(builder, block):
    return [builder.extract_value(block, row) for row in range(block.type.count)]


def _block_of(builder, rows):
    block = ir.ArrayType(rows[0].type, len(rows))(None)
    for index, row in enumerate(rows):
        block = builder.insert_value(block, row, index)
    return block


def _strided(builder, first, stride, count):
    return [builder.gep(first, [builder.mul(stride, WORD(row))]) for row in range(count)]


def _listed(builder, base, offsets, count):
    listed = [builder.load(builder.gep(offsets, [WORD(row)])) for row in range(count)]
    return [builder.gep(base, [offset]) for offset in listed]


@intrinsic(prefer_literal=True)
def zeros(_, rows, lanes):
    block = Block(rows.literal_value, lanes.literal_value)

    def emit(context, builder, signature, arguments):
        return context.get_value_type(block)(None)

    return block(rows, lanes), emit


@intrinsic
def add_outer(_, block, scalars, stride, vector):
    """Return block[i] + scalars[i * stride] * vector, for each row i."""

    def emit(context, builder, signature, arguments):
        sums, first, step, factor = arguments
        addresses = _strided(builder, first, step, block.rows)
        spread = [emit_splat(builder, builder.load(each), block.lanes) for each in addresses]
        pairs = zip(spread, _rows_of(builder, sums), strict=True)
        return _block_of(builder, [emit_multiply_add(builder, a, factor, c) for a, c in pairs])

    return block(block, scalars, types.intp, vector), emit


@intrinsic
def add_to_memory(_, out, stride, rescale, block):
    """Set out[i] = out[i] * rescale + block[i], where out's vectors are `stride` apart."""

    def emit(context, builder, signature, arguments):
        first, step, factor, sums = arguments
        addresses = _strided(builder, first, step, block.rows)
        for address, row in zip(addresses, _rows_of(builder, sums), strict=True):
            earlier = emit_load(builder, "float32", address, block.lanes)
            emit_store(builder, address, emit_multiply_add(builder, earlier, factor, row))

    return types.none(out, types.intp, rescale, block), emit


@intrinsic
def store_block(_, out, stride, block):
    def emit(context, builder, signature, arguments):
        first, step, sums = arguments
        addresses = _strided(builder, first, step, block.rows)
        for address, row in zip(addresses, _rows_of(builder, sums), strict=True):
            emit_store(builder, address, row)

    return types.none(out, types.intp, block), emit


@intrinsic(prefer_literal=True)
def add_products(_, block, left, stride, right, offsets, columns):
    """Return block[i * columns + j] + left[i] * right[j], lane by lane.

    left's vectors are `stride` apart, and right's are at `offsets`.
    """
    count = columns.literal_value

    def emit(context, builder, signature, arguments):
        sums, left_first, step, right_base, listed, _ = arguments
        rights = [
            emit_load(builder, right.element, address, block.lanes)
            for address in _listed(builder, right_base, listed, count)
        ]
        lefts = [
            emit_load(builder, left.element, address, block.lanes)
            for address in _strided(builder, left_first, step, block.rows // count)
        ]
        added = [
            emit_multiply_add(builder, lefts[index // count], rights[index % count], row)
            for index, row in enumerate(_rows_of(builder, sums))
        ]
        return _block_of(builder, added)

    return block(block, left, types.intp, right, offsets, columns), emit


@intrinsic(prefer_literal=True)
def store_totals(_, out, stride, block, columns):
    """Set out[i * stride + j] to the sum of the lanes of a square block's row i * columns + j.

    Adding neighbouring lanes of two vectors at a time takes a third of the instructions that
    summing each vector alone would.
    """
    count = columns.literal_value

    def emit(context, builder, signature, arguments):
        first, step, sums, _ = arguments
        rows = _rows_of(builder, sums)
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [_add_neighbours(builder, a, b) for a, b in pairs]
        (totals,) = rows
        for i, address in enumerate(_strided(builder, first, step, block.rows // count)):
            own = emit_shuffle(builder, totals, totals, range(i * count, (i + 1) * count))
            emit_store(builder, address, own)

    return types.none(out, types.intp, block, columns), emit


def _add_neighbours(builder, a, b):
    lanes = 2 * a.type.count
    even = emit_shuffle(builder, a, b, range(0, lanes, 2))
    odd = emit_shuffle(builder, a, b, range(1, lanes, 2))
    return builder.fadd(even, odd)


@intrinsic(prefer_literal=True)
def prefetch_listed(_, base, offsets, count):
    def emit(context, builder, signature, arguments):
        for address in _listed(builder, arguments[0], arguments[1], count.literal_value):
            emit_prefetch(builder, address, INTO_L1)

    return types.none(base, offsets, count), emit


@intrinsic(prefer_literal=True)
def prefetch_run(_, pointer, elements):
    """Prefetch the cache lines of a run of elements."""
    per_line = LINE_BYTES // element_bytes(pointer.element)

    def emit(context, builder, signature, arguments):
        for offset in range(0, elements.literal_value, per_line):
            emit_prefetch(builder, builder.gep(arguments[0], [WORD(offset)]), INTO_L1)

    return types.none(pointer, elements), emit
