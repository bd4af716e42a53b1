"""Explicit float32 vectors for Numba. LLVM maps them onto AVX-512, AVX2 or NEON registers."""

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model

from batchline_kernels.cpu.elements import (
    FLOAT,
    INT,
    STORAGE,
    emit_call,
    floats,
    integers,
    shaped_like,
    widen,
)
from batchline_kernels.cpu.pointers import declare_operator

FUSING = ("contract",)  # lets a * b + c be one instruction
INTO_L1 = 3  # as LLVM numbers a prefetch's locality
INTO_L2 = 2


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


def emit_load(builder, element, address, lanes):
    vector_type = ir.VectorType(STORAGE[element], lanes)
    raw = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)
    return widen(builder, element, raw)


def emit_store(builder, address, vector):
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)


def emit_shuffle(builder, first, second, places):
    """Pick lanes by their places in the two vectors laid end to end."""
    picks = ir.Constant(ir.VectorType(INT, len(places)), list(places))
    return builder.shuffle_vector(first, second, picks)


def emit_splat(builder, scalar, lanes):
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT(0))
    return emit_shuffle(builder, single, single, [0] * lanes)


def emit_multiply_add(builder, a, b, c):
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, c])


def emit_prefetch(builder, address, locality=INTO_L2):
    """Prefetch one cache line. The address need not be valid."""
    operands = [
        builder.bitcast(address, cgutils.voidptr_t),
        INT(0),  # for reading
        INT(locality),
        INT(1),  # data, not code
    ]
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)


@intrinsic(prefer_literal=True)
def load(_, pointer, lanes):
    def emit(context, builder, signature, arguments):
        return emit_load(builder, pointer.element, arguments[0], lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, lanes), emit


@intrinsic
def store(_, pointer, vector):
    """Store a vector to float32 memory."""

    def emit(context, builder, signature, arguments):
        emit_store(builder, *arguments)

    return types.none(pointer, vector), emit


@intrinsic
def prefetch(_, pointer):
    def emit(context, builder, signature, arguments):
        emit_prefetch(builder, arguments[0])

    return types.none(pointer), emit


@intrinsic(prefer_literal=True)
def splat(_, scalar, lanes):
    """Return a vector with one number in every lane."""

    def emit(context, builder, signature, arguments):
        return emit_splat(builder, arguments[0], lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


def _reduction(combine):
    @intrinsic
    def reduce(_, vector):
        def emit(context, builder, signature, arguments):
            (rest,) = arguments
            while (half := rest.type.count // 2) > 0:
                low = emit_shuffle(builder, rest, rest, range(half))
                high = emit_shuffle(builder, rest, rest, range(half, 2 * half))
                rest = combine(builder, low, high)
            return builder.extract_element(rest, INT(0))

        return types.float32(vector), emit

    return reduce


def _emit_maximum(builder, a, b):
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


sum_of_lanes = _reduction(ir.IRBuilder.fadd)
max_of_lanes = _reduction(_emit_maximum)


@intrinsic
def maximum(_, a, b):
    """Return the larger of two vectors or numbers of one type, or the first if either is NaN."""

    def emit(context, builder, signature, arguments):
        return _emit_maximum(builder, *arguments)

    return a(a, a), emit


@intrinsic
def where_less(_, a, b, if_less, otherwise):
    def emit(context, builder, signature, arguments):
        left, right, when_less, when_not = arguments
        return builder.select(builder.fcmp_ordered("<", left, right), when_less, when_not)

    return a(a, a, a, a), emit


def _define_operator(python_operator, instruction):
    declare_operator(python_operator, Vector, lambda a, _: a(a, a))

    @lower_builtin(python_operator, Vector, Vector)
    def emit(context, builder, signature, arguments):
        return instruction(builder, *arguments, flags=FUSING)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def exp2(_, x):
    """Return 2^x, to float32 accuracy, for a vector or a float32 that is at most 0.

    The result is exactly zero below -100, which keeps subnormals out.
    """

    def emit(context, builder, signature, arguments):
        (power,) = arguments

        def coefficient(degree):
            return floats(math.log(2) ** degree / math.factorial(degree), power)

        rounder = floats(1.5 * 2**23, power)
        shifted = builder.fadd(power, rounder)  # its low bits are round(power)
        fraction = builder.fsub(power, builder.fsub(shifted, rounder))

        # 2^fraction by its Taylor series.
        series = coefficient(7)
        for degree in range(6, -1, -1):
            product = builder.fmul(series, fraction, flags=FUSING)
            series = builder.fadd(product, coefficient(degree), flags=FUSING)

        # Times 2^round(power), by adding to the exponent.
        bits_type = shaped_like(power, INT)
        exponent = builder.shl(builder.bitcast(shifted, bits_type), integers(23, power))
        bits = builder.add(builder.bitcast(series, bits_type), exponent)
        result = builder.bitcast(bits, power.type)

        is_nan = builder.fcmp_unordered("uno", power, power)
        result = builder.select(is_nan, power, result)
        is_tiny = builder.fcmp_ordered("<", power, floats(-100.0, power))
        return builder.select(is_tiny, floats(0.0, power), result)

    return x(x), emit
