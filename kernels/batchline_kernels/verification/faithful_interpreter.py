"""Makes Triton's interpreter do what a GPU does, for kernels that were written for a GPU alone.

It computes on bfloat16 bit patterns as if they were integers, rounds narrowing casts wrongly, and
cannot autotune. Our own kernels avoid all three: see gpu/casts.py. It also ignores
`tl.multiple_of`, which a compiler believes.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import Autotuner, JITFunction, interpreter
from triton.runtime.interpreter import TensorHandle

from batchline_kernels.verification.subject import FALSE_HINT

Operation = Callable[..., TensorHandle]

# NumPy has neither, so the interpreter keeps their bits in unsigned integers.
NARROW_TYPES = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


@contextmanager
def faithful_launches() -> Iterator[set[str]]:
    """Yields the names of the kernels that are launched in the block, or emulated."""
    launched = set()
    launch = interpreter.GridExecutor.__call__
    run = JITFunction.run
    patch_core = interpreter._patch_lang_core
    builder = interpreter.interpreter_builder

    def interpreted(executor: interpreter.GridExecutor, *args: object, **kwargs: object) -> None:
        launched.add(executor.fn.__name__)
        try:
            launch(executor, *args, **kwargs)
        except interpreter.InterpreterError as error:
            hint = re.search(rf"{FALSE_HINT}.*:\d+", str(error))
            raise AssertionError(hint[0]) if hint else error from error.__cause__

    def compiled(function: JITFunction, *args: object, **kwargs: object) -> object:
        launched.add(function.__name__)
        return run(function, *args, **kwargs)

    def with_checked_hints(language: ModuleType, scope: Any) -> None:
        patch_core(language, scope)
        scope.set_attr(language, "multiple_of", _checked_multiple_of)

    corrections: dict[str, Operation] = {
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "binary_op": _binary,
        "create_dot": _dot,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(interpreter.GridExecutor, "__call__", interpreted))
        stack.enter_context(patch.object(JITFunction, "run", compiled))
        stack.enter_context(patch.object(interpreter, "_patch_lang_core", with_checked_hints))
        stack.enter_context(first_autotune_config())
        for name, correction in corrections.items():
            corrected = partial(correction, getattr(builder, name))
            stack.enter_context(patch.object(builder, name, corrected))
        yield launched


def first_autotune_config() -> AbstractContextManager[object]:
    """Nothing can be timed without a GPU, so every config ties, and the first wins."""
    return patch.object(Autotuner, "_bench", lambda *_, **__: [0.0, 0.0, 0.0])


def _checked_multiple_of(input: Any, values: Any) -> Any:  # Triton's names
    """The hint holds for the first of each run of consecutive numbers. A pointer's is in bytes."""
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
    original: Operation, value: TensorHandle, target: tl.dtype, *rounding: object
) -> TensorHandle:
    if target.scalar.name in NARROW_TYPES:
        return _narrowed(_widened(value), target.scalar)
    if value.dtype.scalar.name in NARROW_TYPES:
        return interpreter.interpreter_builder.cast_impl(_widened(value), target)
    return original(value, target, *rounding)


def _binary(
    original: Operation, left: TensorHandle, right: TensorHandle, operation: object
) -> TensorHandle:
    if left.dtype.scalar.name not in NARROW_TYPES:
        return original(left, right, operation)
    result = original(_widened(left), _widened(right), operation)
    return result if result.data.dtype == bool else _narrowed(result, left.dtype.scalar)


def _dot(original: Operation, a: TensorHandle, b: TensorHandle, *rest: object) -> TensorHandle:
    return original(_widened(a), _widened(b), *rest)
