"""The instructions that compute on registers."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
import torch

from batchline_kernels.verification.emulator.block import Action, Rule, ThreadBlock
from batchline_kernels.verification.emulator.ptx import Instruction
from batchline_kernels.verification.emulator.registers import (
    NARROW_FLOATS,
    WARP,
    Array,
    Lanes,
    storage,
)

Function = Callable[..., Any]  # from arrays to an array


def _widened(x: Array) -> Array:
    """Return integers or floats in a type that holds their products."""
    if x.dtype.kind == "f":
        return x.astype(np.longdouble if x.itemsize == 8 else np.float64)
    return x.astype(object if x.itemsize == 8 else f"{x.dtype.kind}{2 * x.itemsize}")


def _high_half(a: Array, b: Array) -> Array:
    high: Array = _widened(a) * _widened(b) >> 8 * a.itemsize
    return high.astype(a.dtype)


def _bits(x: Array) -> Array:
    """Unpack each thread's value into a row of bits, the lowest first."""
    return np.unpackbits(x.copy()[:, None].view(np.uint8), axis=1, bitorder="little")


def _shift(count: Array, like: Array) -> Array:
    clamped: Array = np.minimum(count, 8 * like.itemsize)
    return clamped.astype(like.dtype)


def _extract(x: Array, start: Array, length: Array) -> Array:
    """Extract a bit field, by shifting it to the top and back, which extends a signed one."""
    size = 8 * x.itemsize
    end = np.minimum((start & 255) + (length & 255), size)
    at_top = x << _shift(size - end, x)
    field: Array = at_top >> _shift(size - end + (start & 255), x)
    return np.where(length & 255, field, 0).astype(x.dtype)


def _insert(field: Array, x: Array, start: Array, length: Array) -> Array:
    mask = ((1 << _shift(length, x)) - 1) << _shift(start, x)
    inserted: Array = x & ~mask | field << _shift(start, x) & mask
    return inserted


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    """Pick one of eight bytes by each nibble, or that byte's sign if its top bit is set."""
    nibbles = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(np.stack([a, b], axis=1).view(np.int8), nibbles & 7, axis=1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]


def _joined(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << 32 | low
    return joined


INTEGER: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": _high_half,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.hi": lambda a, b, c: _high_half(a, b) + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.minimum(a, b).clip(min=0),
    "max.relu": lambda a, b: np.maximum(a, b).clip(min=0),
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda x: _bits(x).sum(axis=1),
    "clz": lambda x: (_bits(x)[:, ::-1].cumsum(axis=1) == 0).sum(axis=1),
    "brev": lambda x: np.packbits(_bits(x)[:, ::-1], 1, bitorder="little").view(x.dtype)[:, 0],
    "prmt": _permute,
    "shf.l.wrap": lambda low, high, count: _joined(low, high) << (count & 31) >> 32,
    "shf.r.wrap": lambda low, high, count: _joined(low, high) >> (count & 31),
    "shf.l.clamp": lambda low, high, count: _joined(low, high) << _shift(count, low) >> 32,
    "shf.r.clamp": lambda low, high, count: _joined(low, high) >> _shift(count, low),
}
# These have sources of several types. T is the instruction's, and W is twice as wide.
MIXED: dict[str, tuple[Function, str]] = {
    "mul.wide": (lambda a, b: _widened(a) * b, "T T"),
    "mad.wide": (lambda a, b, c: _widened(a) * b + c, "T T W"),
    "shl": (lambda x, count: x << _shift(count, x), "T u32"),
    "shr": (lambda x, count: x >> _shift(count, x), "T u32"),
    "bfe": (_extract, "T u32 u32"),
    "bfi": (_insert, "T T u32 u32"),
    "selp": (lambda a, b, first: np.where(first, a, b), "T T pred"),
}
FLOAT: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: _widened(a) * b + c,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.xorsign.abs": lambda a, b: np.copysign(np.fmin(abs(a), abs(b)), a) * np.copysign(1, b),
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
# A GPU approximates these, within two units in the last place. Here they are rounded correctly.
SPECIAL: dict[str, Function] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(_widened(x)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    # The rest are true for NaN.
    "nan": lambda a, b: (a != a) | (b != b),
    "neu": operator.ne,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
}
TO_INTEGER: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _elementwise(
    block: ThreadBlock,
    op: Instruction,
    function: Function,
    result: str,
    sources: list[str] | None = None,
    rounding: str = "rn",
) -> Action:
    """Apply `function` in each lane. The sources have the result's type by default."""
    (target,), *operands = op.operands
    kinds = sources or [result] * len(operands)
    readers = [
        block.registers.reader(name, kind) for (name,), kind in zip(operands, kinds, strict=True)
    ]
    write = block.registers.writer(target, result, rounding)
    return lambda lanes: write(lanes, function(*[read(lanes) for read in readers]))


def _integer(block: ThreadBlock, op: Instruction, name: str, kind: str) -> Action:
    return _elementwise(block, op, INTEGER[name], kind)


def _mixed(block: ThreadBlock, op: Instruction, name: str, kind: str) -> Action:
    function, sources = MIXED[name]
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    return _elementwise(
        block, op, function, kind, sources.replace("T", kind).replace("W", wide).split()
    )


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _rounding(modifiers: list[str]) -> str:
    return next((each for each in modifiers if each in ("rz", "rm", "rp")), "rn")


def _float(block: ThreadBlock, op: Instruction, name: str, suffix: str, kind: str) -> Action:
    function = FLOAT.get(name) or SPECIAL[name]
    modifiers = suffix.split(".")
    rounding = _rounding(modifiers)

    def modified(*sources: Array) -> Array:
        if "ftz" in modifiers:
            sources = tuple(map(_flushed, sources))
        result = function(*map(_widened, sources))
        if "sat" in modifiers:
            result = np.fmin(np.fmax(result, 0), 1)
        return _flushed(result) if "ftz" in modifiers else result

    is_plain = not {"ftz", "sat", "rz", "rm", "rp"} & {*modifiers}
    return _elementwise(block, op, function if is_plain else modified, kind, rounding=rounding)


def _compare(block: ThreadBlock, op: Instruction, name: str, kind: str) -> Action:
    if not kind.endswith("x2"):
        return _elementwise(block, op, COMPARISONS[name], "pred", [kind, kind])
    a, b = (block.registers.reader(each, kind) for (each,) in op.operands[1:])
    write = block.registers.vector_writer(op.operands[0], "pred")
    return lambda lanes: write(lanes, COMPARISONS[name](a(lanes), b(lanes)))


def _convert(block: ThreadBlock, op: Instruction, suffix: str, target: str, source: str) -> Action:
    modifiers = suffix.split(".")
    to_integer = next((TO_INTEGER[each] for each in modifiers if each in TO_INTEGER), None)

    def convert(*sources: Array) -> Array:
        x = np.stack(sources[::-1], axis=1) if sources[1:] else sources[0]  # the first goes on top
        if "ftz" in modifiers:
            x = _flushed(x)
        if to_integer:
            x = to_integer(x)
        if target[0] in "us":
            if to_integer or "sat" in modifiers:
                limits = np.iinfo(storage(target))
                x = np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
            return x.astype(storage(target))
        if "satfinite" in modifiers:
            max_value = torch.finfo(NARROW_FLOATS[target.removesuffix("x2")]).max
            x = np.clip(x, -max_value, max_value)
        return np.fmin(np.fmax(x, 0), 1) if "sat" in modifiers else x

    sources = [source] * len(op.operands[1:])
    return _elementwise(block, op, convert, target, sources, _rounding(modifiers))


def _to_tf32(block: ThreadBlock, op: Instruction) -> Action:
    return _elementwise(block, op, lambda bits: (bits + 0x1000) & 0xFFFFE000, "b32")


def _move(block: ThreadBlock, op: Instruction, kind: str) -> Action:
    """Copy a register, or pack or unpack several if either operand is a vector."""
    targets, sources = op.operands
    if len(targets) == len(sources) == 1:
        return _elementwise(block, op, lambda x: x, kind)
    bits = int(kind[1:])
    read = block.registers.vector_reader(sources, bits // len(sources))
    write = block.registers.vector_writer(targets, f"b{bits // len(targets)}")
    return lambda lanes: write(lanes, read(lanes))


def _shuffle(block: ThreadBlock, op: Instruction, mode: str) -> Action:
    def shuffle(x: Array, step: Array, limits: Array, _members: Array) -> Array:
        place = np.arange(len(x))
        lane = place % WARP
        step = step % WARP
        segment = limits >> 8 & 31  # the bits of a lane's number that it shares with its source
        limit = lane & segment | limits & 31 & ~segment
        other = {
            "bfly": lane ^ step,
            "up": lane - step,
            "down": lane + step,
            "idx": lane & segment | step & ~segment,
        }[mode]
        exists = other >= limit if mode == "up" else other <= limit
        return x.take(np.where(exists, place - lane + other, place))

    return _elementwise(block, op, shuffle, "s32")


def _reduce(block: ThreadBlock, op: Instruction, name: str, kind: str) -> Action:
    def reduce(x: Array, members: Array) -> Array:
        combine = cast(np.ufunc, INTEGER[name])
        if not (~members).any():  # for speed
            return np.repeat(combine.reduce(x.reshape(-1, WARP), axis=1, dtype=x.dtype), WARP)
        is_member = _bits(members).astype(bool)  # (threads, lanes)
        seen = np.repeat(x.reshape(-1, WARP), WARP, axis=0)
        starts = np.cumsum(is_member.sum(axis=1)) - is_member.sum(axis=1)
        reduced: Array = combine.reduceat(seen[is_member], starts)
        return reduced

    return _elementwise(block, op, reduce, kind)


def _ballot(block: ThreadBlock, op: Instruction) -> Action:
    def ballot(votes: Array, members: Array) -> Any:
        return np.packbits(votes, bitorder="little").view(np.uint32).repeat(WARP) & members

    return _elementwise(block, op, ballot, "b32", ["pred", "b32"])


def _is_infinite(block: ThreadBlock, op: Instruction, kind: str) -> Action:
    return _elementwise(block, op, np.isinf, "pred", [kind])


def _elect(block: ThreadBlock, op: Instruction) -> Action:
    number, is_elected = (block.registers[name] for name in op.operands[0])

    def elect(lanes: Lanes) -> None:
        number[lanes] = 0
        is_elected[lanes] = block.threads[lanes] % WARP == 0

    return elect


def _any_of(names: Iterable[str]) -> str:
    return f"({'|'.join(names)})"


BITS = r"[bus](?:16|32|64)"
FLOATS = r"b?f16|b?f16x2|f32|f64"
FLOAT_SUFFIX = rf"((?:\.(?:r[nzmp]|approx|full|ftz|sat))*)\.({FLOATS})"
CONVERTED = rf"\.([us](?:8|16|32|64)|{FLOATS}|e4m3x2|e5m2x2)"
CONVERT_SUFFIX = rf"((?:\.(?:r[nzmp]i?|ftz|sat|satfinite))*){CONVERTED}{CONVERTED}"
RULES = [
    Rule(rf"mov\.(pred|{BITS}|f32|f64)", _move, "alu"),
    Rule(r"(?:ld\.param|cvta(?:\.to)?\.global)\.([busf]\d+)", _move, "alu"),
    Rule(rf"{_any_of(INTEGER)}\.(pred|{BITS})", _integer, "alu"),
    Rule(rf"{_any_of(MIXED)}\.({BITS}|f32|f64)", _mixed, "alu"),
    Rule(rf"setp\.{_any_of(COMPARISONS)}(?:\.ftz)?\.({BITS}|{FLOATS})", _compare, "alu"),
    Rule(_any_of(FLOAT) + FLOAT_SUFFIX, _float, "fma"),
    Rule(_any_of(SPECIAL) + FLOAT_SUFFIX, _float, "sfu"),
    Rule("cvt" + CONVERT_SUFFIX, _convert, "convert"),
    Rule(r"cvt\.rna\.tf32\.f32", _to_tf32, "convert"),
    Rule(r"shfl\.sync\.(bfly|up|down|idx)\.b32", _shuffle, "shuffle", together=WARP),
    Rule(r"redux\.sync\.(add|min|max|and|or|xor)\.([bus]32)", _reduce, "shuffle", together=WARP),
    Rule(r"vote\.sync\.ballot\.b32", _ballot, "shuffle", together=WARP),
    Rule(r"testp\.infinite\.(f32|f64)", _is_infinite, "alu"),
    Rule(r"elect\.sync", _elect, "alu", together=WARP),
]
