"""The threads that run a program, all in one parallel region.

Tasks are numbered through the whole program. A thread takes the next number, and starts on it once
every task of the earlier calls is done. The lowest unfinished task can always start, so nothing
deadlocks, however few of the threads really run at once.
"""

import sys

import numba
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from batchline_kernels.cpu.disk_cache import keep_on_disk
from batchline_kernels.cpu.elements import INT, WORD, call
from batchline_kernels.cpu.machine import IS_X86, LINE_BYTES

# A call is these words, and then its arguments.
FUNCTION, MOST_TASKS, TASKS_PER_THREAD, LENGTH, HEADER = range(5)
# A program starts with two counters, each on a cache line of its own, and then has its calls.
TAKEN = 0
DONE = 16
FIRST_CALL = 32
PATIENCE = 256  # spins, about 10 us, before a waiting thread offers its core to others
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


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
    """`scratch` has a row for each thread, with a cache line to spare."""
    for thread in prange(len(scratch)):
        row = numba.int64(scratch.ctypes.data) + numba.int64(thread) * scratch.strides[0]
        aligned = row + -row % LINE_BYTES
        _work(numba.int64(words.ctypes.data), len(words), aligned, len(scratch))


@njit(no_cpython_wrapper=True)
def _work(words, length, scratch, threads):
    number = _count(words, TAKEN)
    first = 0  # the number of this call's first task
    at = FIRST_CALL
    while at < length:
        tasks = min(_read(words, at + MOST_TASKS), threads * _read(words, at + TASKS_PER_THREAD))
        while number < first + tasks:
            spins = 0
            while _read(words, DONE) < first:
                spins += 1
                if spins < PATIENCE:
                    _pause()
                else:
                    _offer_core()
            function = _read(words, at + FUNCTION)
            _call(function, words + 8 * (at + HEADER), number - first, tasks, scratch)
            _count(words, DONE)
            number = _count(words, TAKEN)
        first += tasks
        at += _read(words, at + LENGTH)


def _word_at(builder, words, index):
    return builder.gep(builder.inttoptr(words, WORD.as_pointer()), [index])


@intrinsic
def _read(_, words, index):
    """Whatever a thread wrote before it counted is visible to one that reads that count."""

    def emit(context, builder, signature, arguments):
        return builder.load_atomic(_word_at(builder, *arguments), "acquire", align=8)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _count(_, words, index):
    """Adds one, and returns the value before."""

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
            call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.none(), emit


@intrinsic
def _offer_core(_):
    def emit(context, builder, signature, arguments):
        call(builder, _YIELD, INT, [])

    return types.none(), emit
