"""A kernel is a Numba function of (arguments, task, tasks, scratch), called by its address.

Each is compiled alone, when first used with its kinds of arguments, and kept on disk. Numba would
otherwise compile a function again inside each of its callers.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from numba import njit, types
from numba.core.ccallback import CFunc

from batchline_kernels.cpu.disk_cache import keep_on_disk
from batchline_kernels.cpu.operands import Kind, Operand, Variable, kind_of
from batchline_kernels.cpu.pointers import Pointer
from batchline_kernels.cpu.records import Record

UNLIMITED = 2**31  # as a number of tasks

# Nothing here can raise, so a division by zero must not try to.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(inline="always")  # for a helper that is handed constants, or is very small


class Call(NamedTuple):
    function: int
    most_tasks: int | Variable
    tasks_per_thread: int
    arguments: tuple[Operand, ...]
    scratch_floats: int  # for each thread


class Kernel:
    def __init__(self, function: Callable[..., None], tasks_per_thread: int = 1) -> None:
        self._function = function
        self._tasks_per_thread = tasks_per_thread
        self._compiled: dict[tuple[Kind, ...], Any] = {}

    def __call__(self, arguments: Any, *, most_tasks: int | Variable, scratch: int = 0) -> Call:
        """`arguments` is a NamedTuple of operands. Nothing runs until a `Program` does."""
        kinds = tuple(map(kind_of, arguments))
        if kinds not in self._compiled:
            self._compiled[kinds] = self._compile(arguments._fields, kinds)
        return Call(
            function=self._compiled[kinds].address,
            most_tasks=most_tasks,
            tasks_per_thread=self._tasks_per_thread,
            arguments=arguments,
            scratch_floats=scratch,
        )

    def _compile(self, names: tuple[str, ...], kinds: tuple[Kind, ...]) -> Any:
        record = _record(dict(zip(names, map(_numba_type, kinds), strict=True)))
        signature = (record, types.int64, types.int64, Pointer("float32")), types.void
        function = CFunc(self._function, signature, locals={}, options={"error_model": "numpy"})
        keep_on_disk(function).compile()
        return function


def kernel(tasks_per_thread: int = 1) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, tasks_per_thread=tasks_per_thread)


@inlined
def share(count, task, tasks):
    """This task's run of `count` things."""
    return range(count * task // tasks, count * (task + 1) // tasks)


def _numba_type(kind: Kind) -> types.Type:
    if isinstance(kind, torch.dtype):
        return Pointer(str(kind).removeprefix("torch."))
    if kind in (int, float):
        return types.int64 if kind is int else types.float32
    return _record(dict.fromkeys(kind.__annotations__, types.int64))


def _record(fields: dict[str, types.Type]) -> Record:
    """Its name is part of the key to the cache on disk."""
    described = ",".join(f"{name}:{field.name}" for name, field in fields.items())
    digest = hashlib.sha256(described.encode()).hexdigest()
    return Record(f"record_{digest[:16]}", fields)
