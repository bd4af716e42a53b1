"""Explicit float32 vectors for Numba. LLVM maps them onto AVX-512, AVX2 or NEON registers.

Numba's automatic vectoriser cannot keep a block of accumulators in registers, which the kernels need.
"""

import math
import operator

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LINE_BYTES = 64
LANES = 16  # along a head or a hidden state
# For blocks of accumulators: six vectors of this many lanes leave a quarter of the registers free.
WIDE = (
    64 if "+avx512f" in (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()) else 16
)
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _constant(element, value, lanes):
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def _address(context, builder, array_type, array, index, lanes):
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(
        builder.gep(data, [index]),
        ir.VectorType(context.get_data_type(array_type.dtype), lanes).as_pointer(),
    )


def _call(builder, name, result, *arguments):
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, fastmath=("reassoc",))


def _decode_e4m3(builder, codes, lanes):
    floats = ir.VectorType(_FLOAT, lanes)
    codes = builder.zext(codes, ir.VectorType(_INT, lanes))
    size = builder.and_(codes, _constant(_INT, 0x7F, lanes))
    normal = builder.add(
        builder.shl(size, _constant(_INT, 20, lanes)), _constant(_INT, (127 - 7) << 23, lanes)
    )
    subnormal = builder.fmul(builder.sitofp(size, floats), _constant(_FLOAT, 2.0**-9, lanes))
    is_subnormal = builder.icmp_signed("<", size, _constant(_INT, 8, lanes))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, normal.type), normal)
    sign = builder.shl(builder.xor(codes, size), _constant(_INT, 24, lanes))
    return builder.bitcast(builder.or_(bits, sign), floats)


@intrinsic(prefer_literal=True)
def load(_, array, index, lanes):
    """`lanes` elements from a flat index, as float32. uint8 holds FP8 (e4m3) codes.

    uint16 holds bfloat16, and gives its even elements and then its odd ones, which is a shift and a mask.
    """
    count = lanes.literal_value

    def emit(context, builder, signature, arguments):
        raw = builder.load(
            _address(context, builder, array, arguments[0], arguments[1], count), align=1
        )
        if array.dtype == types.int8:
            return builder.sitofp(raw, ir.VectorType(_FLOAT, count))
        if array.dtype == types.uint16:
            pairs = builder.bitcast(raw, ir.VectorType(_INT, count // 2))
            even = builder.shl(pairs, _constant(_INT, 16, count // 2))
            odd = builder.and_(pairs, _constant(_INT, -1 << 16, count // 2))
            bits = builder.shuffle_vector(
                even, odd, ir.Constant(ir.VectorType(_INT, count), list(range(count)))
            )
            return builder.bitcast(bits, ir.VectorType(_FLOAT, count))
        return _decode_e4m3(builder, raw, count) if array.dtype == types.uint8 else raw

    return Vector(count)(array, types.intp, lanes), emit


@intrinsic
def store(_, array, index, vector):
    def emit(context, builder, signature, arguments):
        builder.store(
            arguments[2],
            _address(context, builder, array, arguments[0], arguments[1], vector.lanes),
            align=1,
        )

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(_, array, index):
    """Ask for one cache line. The address need not be valid."""

    def emit(context, builder, signature, arguments):
        address = builder.bitcast(
            _address(context, builder, array, arguments[0], arguments[1], 1), cgutils.voidptr_t
        )
        read, into_l2, data = _INT(0), _INT(2), _INT(1)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
            [address, read, into_l2, data],
        )

    return types.none(array, types.intp), emit


@intrinsic
def line_elements(_, array):
    """Elements per cache line, as a constant. Numba reads `itemsize` at run time, so a loop over it never unrolls."""
    count = LINE_BYTES * 8 // array.dtype.bitwidth
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


def _splat(builder, scalar, lanes):
    first = builder.insert_element(_constant(_FLOAT, 0.0, lanes), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _constant(_INT, 0, lanes))


@intrinsic(prefer_literal=True)
def splat(_, scalar, lanes):
    count = lanes.literal_value
    return Vector(count)(types.float32, lanes), lambda _, builder, __, values: _splat(
        builder, values[0], count
    )


@intrinsic(prefer_literal=True)
def broadcast(_, array, index, lanes):
    """One float32 element in every lane, with no check for a negative index."""
    count = lanes.literal_value

    def emit(context, builder, signature, arguments):
        element = builder.load(
            _address(context, builder, array, arguments[0], arguments[1], 1), align=4
        )
        return builder.shuffle_vector(element, element, _constant(_INT, 0, count))

    return Vector(count)(array, types.intp, lanes), emit


@intrinsic
def total(_, vector):
    def emit(context, builder, signature, arguments):
        return _call(
            builder,
            f"llvm.vector.reduce.fadd.v{vector.lanes}f32",
            _FLOAT,
            _FLOAT(-0.0),
            arguments[0],
        )

    return types.float32(vector), emit


@intrinsic
def where_less(_, a, b, if_less, otherwise):
    def emit(context, builder, signature, arguments):
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return a(a, b, if_less, otherwise), emit


def _define_operator(python_operator, instruction):
    @intrinsic
    def apply(_, a, b):
        def emit(context, builder, signature, arguments):
            return getattr(builder, instruction)(
                *arguments, flags=("contract",)
            )  # lets a * b + c fuse

        return a(a, b), emit

    @overload(python_operator)
    def implement(a, b):
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def exp2(_, x):
    """2^x for x <= 0, to float32 accuracy; exactly zero below -100, which keeps subnormals out."""

    def emit(context, builder, signature, arguments):
        def number(value):
            return _constant(_FLOAT, value, x.lanes)

        (power,) = arguments
        shifted = builder.fadd(power, number(1.5 * 2**23))  # its low bits are now round(power)
        fraction = builder.fsub(power, builder.fsub(shifted, number(1.5 * 2**23)))
        series = number(math.log(2) ** 7 / math.factorial(7))
        for degree in range(6, -1, -1):
            product = builder.fmul(series, fraction, flags=("contract",))
            series = builder.fadd(
                product, number(math.log(2) ** degree / math.factorial(degree)), flags=("contract",)
            )
        integers = ir.VectorType(_INT, x.lanes)
        exponent = builder.shl(builder.bitcast(shifted, integers), _constant(_INT, 23, x.lanes))
        result = builder.bitcast(
            builder.add(builder.bitcast(series, integers), exponent), power.type
        )
        result = builder.select(builder.fcmp_unordered("uno", power, power), power, result)
        return builder.select(builder.fcmp_ordered("<", power, number(-100.0)), number(0.0), result)

    return x(x), emit


@njit(inline="always")
def maximum(a, b):
    return where_less(a, b, b, a)
