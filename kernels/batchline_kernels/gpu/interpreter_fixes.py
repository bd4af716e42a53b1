"""Every correction that makes Triton's interpreter do what a GPU does, for any kernel.

Left alone, it computes on bfloat16 bit patterns as if they were integers, rounds narrowing casts
wrongly, ignores `tl.multiple_of`, cannot autotune, and refuses some valid uses of constants
and scalars.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partialmethod
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner, interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from batchline_kernels.gpu.interpreter import FALSE_HINT

Original = Callable[..., Any]

# NumPy has neither, so the interpreter keeps their bits in unsigned integers.
NARROW_TYPES = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


def fix_interpreter() -> None:
    """Apply the corrections for the rest of the process, if it interprets its kernels."""
    if triton.knobs.runtime.interpret:
        _apply_once()


@cache
def _apply_once() -> None:
    corrections: list[tuple[type, str, Original]] = [
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_fp_to_fp", _cast),
        (InterpreterBuilder, "binary_op", _binary),
        (InterpreterBuilder, "create_dot", _dot),
        (GridExecutor, "__call__", _launch),
    ]
    for operator in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        corrections.append((tl.constexpr, f"__{operator}__", _constant_on_the_left))
    for owner, name, correction in corrections:
        setattr(owner, name, partialmethod(correction, getattr(owner, name)))
    first_autotune_config().start()

    patch_core = interpreter._patch_lang_core
    patch_tensor = interpreter._patch_lang_tensor

    def with_checked_hints(language: ModuleType, scope: Any) -> None:
        patch_core(language, scope)
        scope.set_attr(language, "multiple_of", _checked_multiple_of)

    # A scalar is an array of one element. Triton 3.6 calls int() on it, which NumPy 2.4 refuses.
    def with_scalar_indices(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_core = with_checked_hints
    interpreter._patch_lang_tensor = with_scalar_indices

    # Every int32 sum is worked out again in int64, for an assertion that only `debug` evaluates.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def first_autotune_config() -> Any:
    """Return a patch under which every config ties, since nothing can be timed without a GPU."""
    return patch.object(Autotuner, "_bench", lambda *_, **__: [0.0, 0.0, 0.0])


def _launch(executor: GridExecutor, original: Original, /, *args: object, **kwargs: object) -> None:
    """Patch the language once a launch. Doing so for every device call is most of the run time."""
    patch_language = interpreter._patch_lang
    patched: dict[int, object] = {}

    def patch_once(function: FunctionType) -> object:
        module = id(function.__globals__)
        if module not in patched:
            # Triton insists on finding `tl` there, but a device function need not name it.
            names_it = any(each is tl or each is tl.core for each in function.__globals__.values())
            patched[module] = patch_language(function) if names_it or not patched else None
        return patched[module]

    try:
        with patch.object(interpreter, "_patch_lang", patch_once):
            original(executor, *args, **kwargs)
    except interpreter.InterpreterError as error:
        hint = re.search(rf"{FALSE_HINT}.*:\d+", str(error))
        raise AssertionError(hint[0]) if hint else error from error.__cause__


def _constant_on_the_left(constant: tl.constexpr, original: Original, other: object) -> object:
    """Leave `CONSTANT * tensor` to the tensor, or the result is a constexpr that holds a tensor."""
    return NotImplemented if isinstance(other, tl.tensor) else original(constant, other)


def _checked_multiple_of(input: Any, values: Any) -> Any:  # Triton's names
    """Check the hint on the first of each run of consecutive numbers. A pointer's is in bytes."""
    numbers = np.atleast_1d(input.handle.data if isinstance(input, tl.tensor) else int(input))
    is_pointer = isinstance(input, tl.tensor) and input.dtype.is_ptr()
    step = max(1, input.dtype.element_ty.primitive_bitwidth // 8) if is_pointer else 1
    begins_run = np.ones(numbers.shape, bool)
    for axis in range(numbers.ndim):
        begins_run &= np.diff(numbers, axis=axis, prepend=numbers.take([0], axis)) != step
    hints = values if isinstance(values, list | tuple | tl.tuple) else [values]
    for hint in map(int, hints):
        if len(wrong := numbers[begins_run & (numbers % hint != 0)]):
            caller = inspect.stack(0)[1]
            raise AssertionError(
                f"{FALSE_HINT}: {wrong[0]} is no multiple of {hint}, "
                f"in tl.multiple_of at {Path(caller.filename).name}:{caller.lineno}"
            )
    return input


def _widened(value: TensorHandle) -> TensorHandle:
    if value.dtype.scalar.name not in NARROW_TYPES:
        return value
    dtype, _ = NARROW_TYPES[value.dtype.scalar.name]
    return TensorHandle(torch.tensor(value.data).view(dtype).float().numpy(), tl.float32)


def _narrowed(value: TensorHandle, target: tl.dtype) -> TensorHandle:
    dtype, bits = NARROW_TYPES[target.name]
    wide = torch.tensor(value.data.astype(np.float32))
    if dtype.itemsize == 1:
        wide = wide.clamp(-448, 448)  # a GPU's conversion saturates
    return TensorHandle(wide.to(dtype).view(bits).numpy(), target)


def _cast(
    builder: Any, original: Original, value: TensorHandle, target: tl.dtype, *rounding: object
) -> TensorHandle:
    if target.scalar.name in NARROW_TYPES:
        return _narrowed(_widened(value), target.scalar)
    if value.dtype.scalar.name in NARROW_TYPES:
        return builder.cast_impl(_widened(value), target)
    return original(builder, value, target, *rounding)


def _binary(
    builder: Any, original: Original, left: TensorHandle, right: TensorHandle, operation: object
) -> TensorHandle:
    result = original(builder, _widened(left), _widened(right), operation)
    # Triton gives a comparison the type of its operands. A scalar one then broadcasts to numbers,
    # which 3.9 refuses as a mask.
    if result.data.dtype == bool:
        result.dtype = tl.int1
    elif left.dtype.scalar.name in NARROW_TYPES:
        result = _narrowed(result, left.dtype.scalar)
    return result


def _dot(
    builder: Any, original: Original, a: TensorHandle, b: TensorHandle, *rest: object
) -> TensorHandle:
    # NumPy multiplies float16 matrices without BLAS, which is slow.
    a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar.is_fp16() else x for x in (a, b))
    return original(builder, _widened(a), _widened(b), *rest)
