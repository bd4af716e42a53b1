"""How each type of element becomes float32 and back, as LLVM code for a scalar or a vector."""

import torch
from llvmlite import ir
from numba.core import cgutils

FLOAT = ir.FloatType()
INT = ir.IntType(32)
WORD = ir.IntType(64)

# The LLVM type that stores each of PyTorch's dtypes.
STORAGE = {
    "float32": FLOAT,
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    "float8_e4m3fn": ir.IntType(8),
    "int8": ir.IntType(8),
    "int32": INT,
    "int64": WORD,
}
INDICES = ("int32", "int64")  # these stay integers


def element_bytes(element: str) -> int:
    dtype: torch.dtype = getattr(torch, element)
    return dtype.itemsize


def shaped_like(value, element):
    """Return the scalar or vector type of `value`, with another element type."""
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(element, value.type.count)
    return element


def integers(number, like):
    return ir.Constant(shaped_like(like, INT), number)


def floats(number, like):
    return ir.Constant(shaped_like(like, FLOAT), number)


def emit_call(builder, name, result_type, operands, **options):
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands, **options)


def widen(builder, element, raw):
    wide = shaped_like(raw, FLOAT)
    if element == "float16":
        return builder.fpext(raw, wide)
    if element == "bfloat16":
        bits = builder.zext(raw, shaped_like(raw, INT))
        return builder.bitcast(builder.shl(bits, integers(16, raw)), wide)
    if element == "float8_e4m3fn":
        return _from_e4m3(builder, raw)
    if element == "int8":
        return builder.sitofp(raw, wide)
    return raw


def narrow(builder, element, value):
    """Round float32 to the nearest element, ties to even. It must be in an 8-bit type's range."""
    stored = shaped_like(value, STORAGE[element])
    if element == "float16":
        return builder.fptrunc(value, stored)
    if element == "bfloat16":
        rounded = _round_off(builder, builder.bitcast(value, shaped_like(value, INT)), places=16)
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, integers(0x7FC0, value), rounded), stored)
    if element == "float8_e4m3fn":
        return builder.trunc(_to_e4m3(builder, value), stored)
    if element == "int8":
        return builder.trunc(_nearest_in_low_bits(builder, value), stored)
    return value


def _round_off(builder, bits, places):
    odd = builder.and_(builder.lshr(bits, integers(places, bits)), integers(1, bits))
    under_half = integers(2 ** (places - 1) - 1, bits)
    return builder.lshr(builder.add(builder.add(bits, under_half), odd), integers(places, bits))


def _nearest_in_low_bits(builder, value):
    """Round to an integer in the low bits, by adding a float32 too large to have a fraction."""
    shifted = builder.fadd(value, floats(1.5 * 2**23, value))
    return builder.bitcast(shifted, shaped_like(value, INT))


def _from_e4m3(builder, raw):
    wide = shaped_like(raw, FLOAT)
    codes = builder.zext(raw, shaped_like(raw, INT))
    size = builder.and_(codes, integers(0x7F, raw))
    shifted = builder.shl(size, integers(20, raw))
    normal = builder.add(shifted, integers((127 - 7) << 23, raw))  # the exponents' biases
    subnormal = builder.fmul(builder.sitofp(size, wide), floats(2.0**-9, raw))
    is_subnormal = builder.icmp_signed("<", size, integers(8, raw))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, normal.type), normal)
    sign = builder.shl(builder.xor(codes, size), integers(24, raw))
    return builder.bitcast(builder.or_(bits, sign), wide)


def _to_e4m3(builder, value):
    bits = builder.bitcast(value, shaped_like(value, INT))
    size_bits = builder.and_(bits, integers(0x7FFFFFFF, value))
    size = builder.bitcast(size_bits, value.type)
    rounded = _round_off(builder, size_bits, places=20)
    normal = builder.sub(rounded, integers((127 - 7) << 3, value))  # the exponents' biases
    subnormal = _nearest_in_low_bits(builder, builder.fmul(size, floats(2.0**9, value)))
    is_subnormal = builder.fcmp_ordered("<", size, floats(2.0**-6, value))
    sign = builder.lshr(builder.xor(bits, size_bits), integers(24, value))
    return builder.or_(builder.select(is_subnormal, subnormal, normal), sign)
