"""Casts and products that are one plain operation on a GPU, and still right in Triton's interpreter.

The interpreter multiplies bfloat16 bit patterns as integers and rounds its narrowing casts wrongly.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _interpreted():
    return triton.knobs.runtime.interpret


@triton.jit
def round_to_integer(x):
    """Nearest, ties to even, for |x| < 2^22: adding 1.5 * 2^23 pushes the fraction out of a float32."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _drop_bits(x, COUNT: tl.constexpr):
    bits = x.to(tl.uint32, bitcast=True)
    return (bits + ((1 << (COUNT - 1)) - 1) + ((bits >> COUNT) & 1)) >> COUNT


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to `dtype`, rounded to nearest."""
    if dtype == tl.int8:
        result = round_to_integer(x).to(dtype)
    elif _interpreted() and dtype == tl.bfloat16:
        result = _drop_bits(x, 16).to(tl.uint16).to(dtype, bitcast=True)
    elif _interpreted() and dtype == tl.float8e4nv:
        size = tl.abs(x)
        subnormal = round_to_integer(size * 512.0).to(tl.uint32)
        code = tl.where(size < 2.0**-6, subnormal, _drop_bits(size, 20) - ((127 - 7) << 3))
        sign = x.to(tl.uint32, bitcast=True) >> 31
        result = (code | (sign << 7)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a, b, accumulator):
    """accumulator + a @ b in float32. float32 inputs are multiplied exactly, not as tf32."""
    if _interpreted():
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")
