"""Casts and products that are one plain operation on a GPU, and still right in the interpreter.

Triton's interpreter multiplies bfloat16 bit patterns as integers, and rounds its narrowing casts
wrongly.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.interpreter import mend_interpreter

if triton.knobs.runtime.interpret:  # a user may have set TRITON_INTERPRET and called nothing
    mend_interpreter()


@triton.constexpr_function
def _interpreted():
    return triton.knobs.runtime.interpret


@triton.jit
def _round_to_integer(x):
    """Nearest, ties to even, for |x| < 2^22: adding 1.5 * 2^23 pushes out a float32's fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _drop_bits(x, COUNT: tl.constexpr):
    """A float32's bits without the last COUNT, rounded to nearest, ties to even."""
    bits = x.to(tl.uint32, bitcast=True)
    is_odd = (bits >> COUNT) & 1
    return (bits + ((1 << (COUNT - 1)) - 1) + is_odd) >> COUNT


@triton.jit
def _e4m3_code(x):
    size = tl.abs(x)
    normal = _drop_bits(size, 20) - ((127 - 7) << 3)  # the exponent's bias goes from 127 to 7
    subnormal = _round_to_integer(size * 512.0).to(tl.uint32)
    code = tl.where(size < 2.0**-6, subnormal, normal)
    sign = x.to(tl.uint32, bitcast=True) >> 31
    return (code | (sign << 7)).to(tl.uint8)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to `dtype`, rounded to nearest."""
    if dtype == tl.int8:
        result = _round_to_integer(x).to(dtype)
    elif _interpreted() and dtype == tl.bfloat16:
        result = _drop_bits(x, 16).to(tl.uint16).to(dtype, bitcast=True)
    elif _interpreted() and dtype == tl.float8e4nv:
        result = _e4m3_code(x).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def widen(codes, dtype: tl.constexpr):
    """A cache's elements as `dtype`. Every FP8 and INT8 code is exact in 16 bits."""
    if _interpreted() and codes.dtype != dtype:
        result = narrow(codes.to(tl.float32), dtype)
    else:
        result = codes.to(dtype)
    return result


@triton.jit
def dot(a, b, accumulator):
    """accumulator + a @ b in float32. float32 inputs are multiplied exactly, not as tf32."""
    if _interpreted():
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")
