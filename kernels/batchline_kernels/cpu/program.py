"""Runs a list of kernel calls with one call from Python, much as a CUDA graph does.

The whole program runs in one parallel region, and its tasks are numbered from start to end. A
thread takes the next number, and starts on it once every task of the earlier calls is done. The
lowest unfinished task can always start, so nothing deadlocks, however few threads really run.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from batchline_kernels.cpu.disk_cache import keep_on_disk
from batchline_kernels.cpu.elements import INT, WORD, emit_call
from batchline_kernels.cpu.kernel import Call, Offset, Operand, Value, Variable, word_of
from batchline_kernels.cpu.machine import IS_X86, LINE_BYTES

# A call is these words, and then its arguments.
FUNCTION, MAX_TASKS, TASKS_PER_THREAD, LENGTH, HEADER = range(5)
# A program starts with two counters, each on a cache line of its own, and then has its calls.
TAKEN = 0
DONE = 16
FIRST_CALL = 32
MAX_SPINS = 256  # about 10 us, after which a waiting thread yields its core
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


class Program:
    """Kernel calls that run in order, with the values of their variables given for each run."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # which keep their tensors alive
        self._scratch_floats = max((call.scratch_floats for call in calls), default=0)

        # A variable's word holds the offset that is added to its value.
        words = [0] * FIRST_CALL
        places = []
        sources = []
        self._variables: dict[Variable, int] = {}
        for operand in _operands(calls):
            if not isinstance(operand, Variable | Offset):
                words.append(word_of(operand))
                continue
            variable = operand.tensor if isinstance(operand, Offset) else operand
            places.append(len(words))
            sources.append(self._variables.setdefault(variable, len(self._variables)))
            words.append(operand.offset_bytes if isinstance(operand, Offset) else 0)
        self._words = np.array(words, np.int64)
        self._places = np.array(places, np.intp)
        self._sources = np.array(sources, np.intp)

    def __call__(self, values: Mapping[Variable, Value]) -> None:
        bound = np.array([word_of(values[variable]) for variable in self._variables], np.int64)
        words = self._words.copy()
        words[self._places] += bound[self._sources]
        _launch(words, self._scratch_floats)


def run(*calls: Call) -> None:
    """Run calls that have no variables, once."""
    words = [0] * FIRST_CALL
    words += map(word_of, cast(list[Value], _operands(calls)))
    _launch(np.array(words, np.int64), max((call.scratch_floats for call in calls), default=0))


def _operands(calls: Sequence[Call]) -> list[Operand]:
    operands: list[Operand] = []
    for call in calls:
        length = HEADER + len(call.arguments)
        operands += (call.function, call.max_tasks, call.tasks_per_thread, length)
        operands += call.arguments
    return operands


def _launch(words: NDArray[np.int64], scratch_floats: int) -> None:
    scratch = np.empty((follow_torch_threads(), scratch_floats + LINE_BYTES // 4), np.float32)
    run_tasks(words, scratch)


def follow_torch_threads() -> int:
    """Give Numba PyTorch's thread count, so that one setting governs a whole forward pass."""
    wanted = torch.get_num_threads()
    threads: int = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # they share OpenMP, which Numba sets up on first use
        torch.set_num_threads(wanted)
    return threads


@keep_on_disk
@njit(parallel=True, nogil=True)
def run_tasks(words, scratch):
    """Run a program on a thread for each row of `scratch`, which has a cache line to spare."""
    for thread in prange(len(scratch)):
        row = numba.int64(scratch.ctypes.data) + numba.int64(thread) * scratch.strides[0]
        aligned = row + -row % LINE_BYTES
        _work(numba.int64(words.ctypes.data), len(words), aligned, len(scratch))


@njit(no_cpython_wrapper=True)
def _work(words, length, scratch, threads):
    number = _fetch_add(words, TAKEN)
    first = 0  # the number of this call's first task
    at = FIRST_CALL
    while at < length:
        tasks = min(_read(words, at + MAX_TASKS), threads * _read(words, at + TASKS_PER_THREAD))
        while number < first + tasks:
            spins = 0
            while _read(words, DONE) < first:
                spins += 1
                if spins < MAX_SPINS:
                    _pause()
                else:
                    _yield_core()
            function = _read(words, at + FUNCTION)
            _call(function, words + 8 * (at + HEADER), number - first, tasks, scratch)
            _fetch_add(words, DONE)
            number = _fetch_add(words, TAKEN)
        first += tasks
        at += _read(words, at + LENGTH)


def _word_at(builder, words, index):
    return builder.gep(builder.inttoptr(words, WORD.as_pointer()), [index])


@intrinsic
def _read(_, words, index):
    """Load a word with acquire order, so that writes made before its increment are visible."""

    def emit(context, builder, signature, arguments):
        return builder.load_atomic(_word_at(builder, *arguments), "acquire", align=8)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _fetch_add(_, words, index):
    """Add one to a word atomically, and return its earlier value."""

    def emit(context, builder, signature, arguments):
        return builder.atomic_rmw("add", _word_at(builder, *arguments), WORD(1), "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _call(_, function, arguments, task, tasks, scratch):
    def emit(context, builder, signature, values):
        pointer = WORD.as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [pointer, WORD, WORD, pointer])
        function, record, task, tasks, scratch = values
        builder.call(
            builder.inttoptr(function, function_type.as_pointer()),
            [builder.inttoptr(record, pointer), task, tasks, builder.inttoptr(scratch, pointer)],
        )

    return types.none(*[types.int64] * 5), emit


@intrinsic
def _pause(_):
    def emit(context, builder, signature, arguments):
        if IS_X86:
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.none(), emit


@intrinsic
def _yield_core(_):
    def emit(context, builder, signature, arguments):
        emit_call(builder, _YIELD, INT, [])

    return types.none(), emit
