"""Compiles a CPU kernel, and describes one call of it as 64-bit words.

A kernel is a Numba function of (arguments, task, tasks, scratch) that is called by its address.
Each is compiled alone, when first used with its kinds of arguments, and kept on disk. Numba would
otherwise compile a function again inside each of its callers.
"""

import hashlib
import struct
from array import array
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from numba import njit, types
from numba.core.ccallback import CFunc
from torch import Tensor

from batchline_kernels.cpu.disk_cache import keep_on_disk
from batchline_kernels.cpu.pointers import Pointer, Record

# int, float, the dtype of a tensor, or the NamedTuple class of a table's rows.
Kind = type | torch.dtype

ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")  # an optional tensor that was left out
ABSENT_INDICES = torch.empty(0, dtype=torch.int32, device="cpu")

UNLIMITED = 2**31  # as a number of tasks

# Nothing here can raise, so a division by zero must not try to.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(inline="always")  # for a helper that is handed constants, or is very small


class Table:
    """An array of NamedTuples of integers, which a kernel reads as `table[index].field`."""

    def __init__(self, row_type: type, rows: Sequence[tuple[int, ...]]) -> None:
        self.row_type = row_type
        self._words = array("q", chain.from_iterable(rows))
        self.address, _ = self._words.buffer_info()


Value = int | float | Tensor | Table


class Variable:
    """An argument whose value is given for each run of a program."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind


class Offset(NamedTuple):
    """A pointer some elements into the tensor that a variable holds."""

    tensor: Variable
    elements: int

    @property
    def offset_bytes(self) -> int:
        assert isinstance(self.tensor.kind, torch.dtype)
        return self.elements * self.tensor.kind.itemsize


Operand = Value | Variable | Offset


def kind_of(operand: Operand) -> Kind:
    if isinstance(operand, int):
        return int
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, float):
        return float
    if isinstance(operand, Table):
        return operand.row_type
    return operand.kind if isinstance(operand, Variable) else operand.tensor.kind


def word_of(value: Value) -> int:
    """Return the 64-bit word in which a kernel receives a value."""
    if isinstance(value, int):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, Table):
        return value.address
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits


class Call(NamedTuple):
    """One call of a compiled kernel, which a `Program` runs."""

    function: int  # the address of its code
    max_tasks: int | Variable
    tasks_per_thread: int
    arguments: tuple[Operand, ...]
    scratch_floats: int  # for each thread


class Kernel:
    """Decorates a kernel, which reads each keyword of its call as a field of its first argument."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[tuple[str, ...], tuple[Kind, ...]], Any] = {}

    def __call__(
        self,
        *,
        max_tasks: int | Variable,
        tasks_per_thread: int = 1,
        scratch_floats: int = 0,
        **arguments: Operand | None,
    ) -> Call:
        """Return a call, without running it. An argument of None becomes a null pointer."""
        operands = tuple([ABSENT if each is None else each for each in arguments.values()])
        form = tuple(arguments), tuple(map(kind_of, operands))
        if (function := self._compiled.get(form)) is None:
            function = self._compiled[form] = self._compile(*form)
        return Call(function.address, max_tasks, tasks_per_thread, operands, scratch_floats)

    def _compile(self, names: tuple[str, ...], kinds: tuple[Kind, ...]) -> Any:
        record = _record(dict(zip(names, map(_numba_type, kinds), strict=True)))
        signature = (record, types.int64, types.int64, Pointer("float32")), types.void
        function = CFunc(self._function, signature, locals={}, options={"error_model": "numpy"})
        keep_on_disk(function).compile()
        return function


@inlined
def task_range(count, task, tasks):
    """Return the part of `range(count)` that belongs to one of `tasks` equal tasks."""
    return range(count * task // tasks, count * (task + 1) // tasks)


def _numba_type(kind: Kind) -> types.Type:
    if isinstance(kind, torch.dtype):
        return Pointer(str(kind).removeprefix("torch."))
    if kind in (int, float):
        return types.int64 if kind is int else types.float32
    return _record(dict.fromkeys(kind.__annotations__, types.int64))


def _record(fields: dict[str, types.Type]) -> Record:
    """Return a record type named by its fields, since the name keys the cache on disk."""
    described = ",".join(f"{name}:{field.name}" for name, field in fields.items())
    digest = hashlib.sha256(described.encode()).hexdigest()
    return Record(f"record_{digest[:16]}", fields)
