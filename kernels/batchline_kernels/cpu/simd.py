"""Explicit float32 vectors for Numba. LLVM maps them onto AVX-512, AVX2 or NEON registers.

Numba's own vectoriser cannot keep a block of accumulators in registers, which the kernels need.
An intrinsic is called with its arguments' types. It returns its signature, and an `emit` function
that is handed their values.
"""

import math
import operator

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_CPU_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)

LINE_BYTES = 64
LANES = 16  # along a head or a hidden state
# For blocks of accumulators: six vectors of this many lanes leave a quarter of the registers free.
WIDE = 64 if "+avx512f" in _CPU_FEATURES else 16


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _floats(value, lanes):
    return ir.Constant(ir.VectorType(_FLOAT, lanes), [value] * lanes)


def _integers(value, lanes):
    return ir.Constant(ir.VectorType(_INT, lanes), [value] * lanes)


def _address(context, builder, signature, arguments, lanes):
    """A pointer to `lanes` elements, for an intrinsic that starts with an array and an index."""
    array_type = signature.args[0]
    array, index = arguments[:2]
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), lanes)
    return builder.bitcast(builder.gep(data, [index]), vector_type.as_pointer())


def _declare(builder, name, result_type, arguments):
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return cgutils.get_or_insert_function(builder.module, function_type, name)


def _decode_e4m3(builder, raw, lanes):
    floats = ir.VectorType(_FLOAT, lanes)
    codes = builder.zext(raw, ir.VectorType(_INT, lanes))
    size = builder.and_(codes, _integers(0x7F, lanes))
    shifted = builder.shl(size, _integers(20, lanes))
    normal = builder.add(shifted, _integers((127 - 7) << 23, lanes))  # the exponents' biases
    subnormal = builder.fmul(builder.sitofp(size, floats), _floats(2.0**-9, lanes))
    is_subnormal = builder.icmp_signed("<", size, _integers(8, lanes))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, normal.type), normal)
    sign = builder.shl(builder.xor(codes, size), _integers(24, lanes))
    return builder.bitcast(builder.or_(bits, sign), floats)


def _decode_bfloat16(builder, raw, lanes):
    pairs = builder.bitcast(raw, ir.VectorType(_INT, lanes // 2))
    even = builder.shl(pairs, _integers(16, lanes // 2))
    odd = builder.and_(pairs, _integers(-1 << 16, lanes // 2))
    in_order = ir.Constant(ir.VectorType(_INT, lanes), list(range(lanes)))
    bits = builder.shuffle_vector(even, odd, in_order)
    return builder.bitcast(bits, ir.VectorType(_FLOAT, lanes))


@intrinsic(prefer_literal=True)
def load(_, array, index, lanes):
    """`lanes` elements from a flat index, as float32. uint8 holds FP8 (e4m3) codes.

    uint16 holds bfloat16. It gives its even elements and then its odd ones: a shift and a mask.
    """
    count = lanes.literal_value

    def emit(context, builder, signature, arguments):
        raw = builder.load(_address(context, builder, signature, arguments, count), align=1)
        if array.dtype == types.int8:
            return builder.sitofp(raw, ir.VectorType(_FLOAT, count))
        if array.dtype == types.uint8:
            return _decode_e4m3(builder, raw, count)
        if array.dtype == types.uint16:
            return _decode_bfloat16(builder, raw, count)
        return raw

    return Vector(count)(array, types.intp, lanes), emit


@intrinsic
def store(_, array, index, vector):
    def emit(context, builder, signature, arguments):
        address = _address(context, builder, signature, arguments, vector.lanes)
        builder.store(arguments[2], address, align=1)

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(_, array, index):
    """Ask for one cache line. The address need not be valid."""

    def emit(context, builder, signature, arguments):
        address = _address(context, builder, signature, arguments, lanes=1)
        operands = [
            builder.bitcast(address, cgutils.voidptr_t),
            _INT(0),  # for reading
            _INT(2),  # into L2
            _INT(1),  # data, not code
        ]
        builder.call(_declare(builder, "llvm.prefetch.p0", ir.VoidType(), operands), operands)

    return types.none(array, types.intp), emit


@intrinsic
def line_elements(_, array):
    """Elements per cache line, as a constant: a loop over Numba's `itemsize` never unrolls."""

    def emit(context, builder, signature, arguments):
        return context.get_constant(types.intp, LINE_BYTES * 8 // array.dtype.bitwidth)

    return types.intp(array), emit


@intrinsic(prefer_literal=True)
def splat(_, scalar, lanes):
    """A number in every lane."""
    count = lanes.literal_value

    def emit(context, builder, signature, arguments):
        first = builder.insert_element(_floats(0.0, count), arguments[0], _INT(0))
        return builder.shuffle_vector(first, first, _integers(0, count))

    return Vector(count)(types.float32, lanes), emit


@intrinsic(prefer_literal=True)
def broadcast(_, array, index, lanes):
    """One float32 element in every lane, with no check for a negative index."""
    count = lanes.literal_value

    def emit(context, builder, signature, arguments):
        element = builder.load(_address(context, builder, signature, arguments, lanes=1), align=4)
        return builder.shuffle_vector(element, element, _integers(0, count))

    return Vector(count)(array, types.intp, lanes), emit


@intrinsic
def total(_, vector):
    """The sum of the lanes."""

    def emit(context, builder, signature, arguments):
        operands = [_FLOAT(-0.0), arguments[0]]
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        reduce = _declare(builder, name, _FLOAT, operands)
        return builder.call(reduce, operands, fastmath=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def where_less(_, a, b, if_less, otherwise):
    def emit(context, builder, signature, arguments):
        left, right, when_less, when_not = arguments
        return builder.select(builder.fcmp_ordered("<", left, right), when_less, when_not)

    return a(a, b, if_less, otherwise), emit


def _define_operator(python_operator, instruction):
    @intrinsic
    def apply(_, a, b):
        def emit(context, builder, signature, arguments):
            left, right = arguments
            return instruction(builder, left, right, flags=("contract",))  # lets a * b + c fuse

        return a(a, b), emit

    @overload(python_operator)
    def implement(a, b):
        if isinstance(a, Vector) and a == b:
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def exp2(_, x):
    """2^x for x <= 0, to float32 accuracy; exactly zero below -100, which keeps subnormals out."""
    lanes = x.lanes

    def coefficient(degree):
        return _floats(math.log(2) ** degree / math.factorial(degree), lanes)

    def emit(context, builder, signature, arguments):
        (power,) = arguments
        rounder = _floats(1.5 * 2**23, lanes)
        shifted = builder.fadd(power, rounder)  # its low bits are round(power)
        fraction = builder.fsub(power, builder.fsub(shifted, rounder))

        # 2^fraction by its Taylor series.
        series = coefficient(7)
        for degree in range(6, -1, -1):
            product = builder.fmul(series, fraction, flags=("contract",))
            series = builder.fadd(product, coefficient(degree), flags=("contract",))

        # Times 2^round(power), by adding to the exponent.
        integers = ir.VectorType(_INT, lanes)
        exponent = builder.shl(builder.bitcast(shifted, integers), _integers(23, lanes))
        bits = builder.add(builder.bitcast(series, integers), exponent)
        result = builder.bitcast(bits, power.type)

        is_nan = builder.fcmp_unordered("uno", power, power)
        result = builder.select(is_nan, power, result)
        is_tiny = builder.fcmp_ordered("<", power, _floats(-100.0, lanes))
        return builder.select(is_tiny, _floats(0.0, lanes), result)

    return x(x), emit


@njit(inline="always")
def maximum(a, b):
    return where_less(a, b, b, a)
