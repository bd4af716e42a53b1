"""Watches Triton's interpreter: counts bytes and FLOPs per program, and checks every address."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

Addresses = NDArray[np.int64]
ProgramId = tuple[int, ...]
Operation = Callable[..., TensorHandle]  # a method of the interpreter's builder

OPERATIONS_ON_POINTERS = ("create_addptr", "create_splat", "create_broadcast", "create_expand_dims")

H100_SMS = 132


class Access(NamedTuple):
    """What one of the builder's methods does to memory, and which of its arguments say where."""

    verb: str
    pointer: int
    mask: int | None


ACCESSES = {
    "create_masked_load": Access("loads", pointer=0, mask=1),
    "create_masked_store": Access("stores", pointer=0, mask=2),
    "create_atomic_rmw": Access("updates", pointer=1, mask=3),
    "create_atomic_cas": Access("updates", pointer=0, mask=None),
}


class MemoryFault(AssertionError):
    """A kernel strays outside a tensor, races with another program, or leaves output unwritten."""


@dataclass
class Work:
    loaded: int = 0  # bytes
    stored: int = 0
    flops: int = 0


@dataclass
class TracedLaunch:
    kernel: str
    programs: defaultdict[ProgramId, Work] = field(default_factory=lambda: defaultdict(Work))


@dataclass
class Trace:
    checks: bool
    launches: list[TracedLaunch] = field(default_factory=list)
    written: list[Addresses] = field(default_factory=list)

    def total(self, counter: str) -> int:
        """Return the sum over all programs of a field of `Work`."""
        total = 0
        for launch in self.launches:
            total += sum(getattr(work, counter) for work in launch.programs.values())
        return total

    def assert_written(self, output: Tensor) -> None:
        """Fail unless every element of a contiguous output was stored by some program."""
        wanted = output.data_ptr() + np.arange(output.numel()) * output.element_size()
        missing = np.setdiff1d(wanted, _joined(self.written))
        if len(missing):
            raise MemoryFault(
                f"{len(missing)} of {output.numel()} output elements were never written"
            )


@contextmanager
def trace_launches(checks: bool = True) -> Iterator[Trace]:
    """Trace every interpreted launch in the block. With `checks`, a bad access raises instead."""
    trace = Trace(checks)
    launch = interpreter.GridExecutor.__call__

    def traced(executor: interpreter.GridExecutor, *args: object, **kwargs: object) -> None:
        watcher = _Watcher(trace, executor.fn.__name__, arguments=(*args, *kwargs.values()))
        with watcher.installed():
            try:
                launch(executor, *args, **kwargs)
            except interpreter.InterpreterError as error:
                raise watcher.fault or error from None
        watcher.finish()

    with patch.object(interpreter.GridExecutor, "__call__", traced):
        yield trace


class _Watcher:
    """Wraps the interpreter's memory operations for one launch.

    A pointer carries the arguments that it may have come from, so an access that strays into a
    neighbouring tensor is caught too.
    """

    def __init__(self, trace: Trace, kernel: str, arguments: tuple[object, ...]) -> None:
        self.trace = trace
        self.launch = TracedLaunch(kernel)
        self.builder = interpreter.interpreter_builder
        self.tensors = list(_tensors(arguments))
        # The addresses that each program loads, stores and updates by atomics, by that verb.
        self.addresses: dict[str, defaultdict[ProgramId, list[Addresses]]] = {
            access.verb: defaultdict(list) for access in ACCESSES.values()
        }
        self.fault: MemoryFault | None = None
        trace.launches.append(self.launch)

    @contextmanager
    def installed(self) -> Iterator[None]:
        hooks: dict[str, Operation] = {"create_dot": self._dot}
        hooks |= {name: partial(self._access, access) for name, access in ACCESSES.items()}
        if self.trace.checks:
            hooks |= dict.fromkeys(OPERATIONS_ON_POINTERS, self._derive)
        with ExitStack() as stack:
            for name, hook in hooks.items():
                original = getattr(self.builder, name)
                stack.enter_context(patch.object(self.builder, name, partial(hook, original)))
            yield

    def finish(self) -> None:
        """Record what the launch wrote, and fail if two of its programs race."""
        per_program = [np.unique(_joined(each)) for each in self.addresses["stores"].values()]
        updates = self.addresses["updates"]
        self.trace.written += [*per_program, *map(_joined, updates.values())]
        everything = _joined(per_program)
        if len(np.unique(everything)) < len(everything):
            raise MemoryFault(f"{self.launch.kernel}: two programs write one address")
        if len(everything) and not updates:  # after an atomic, one may read another's stores
            self._refuse_reads_of_others(np.sort(everything))

    def _refuse_reads_of_others(self, written: Addresses) -> None:
        """Fail if a program loads another's store, a race that running them in order would hide."""
        for program, loads in self.addresses["loads"].items():
            loaded = _joined(loads)
            loaded = loaded[(loaded >= written[0]) & (loaded <= written[-1])]
            shared = loaded[written[np.searchsorted(written, loaded)] == loaded]
            own = self.addresses["stores"].get(program, [])
            if len(shared) and not np.isin(shared, _joined(own)).all():
                raise MemoryFault(
                    f"{self.launch.kernel}: program {program} loads what another program stores"
                )

    def _access(self, access: Access, original: Operation, *args: Any) -> TensorHandle:
        """Count and check a load, a store or an atomic, and then carry it out."""
        pointer = args[access.pointer]
        mask = True if access.mask is None else args[access.mask]
        if isinstance(mask, TensorHandle):  # a block pointer's mask is a bare array
            mask = mask.data
        live = np.broadcast_to(np.asarray(mask, bool), pointer.data.shape)
        addresses = pointer.data[live].astype(np.int64)
        program = self.builder.grid_idx
        if self.trace.checks:
            if not any(_holds(owner, addresses) for owner in self._owners(pointer)):
                self.fault = MemoryFault(
                    f"{self.launch.kernel}: program {program} {access.verb} outside its tensor"
                )
                raise self.fault
            self.addresses[access.verb][program].append(addresses)
        size = len(addresses) * pointer.get_element_ty().primitive_bitwidth // 8
        if access.verb == "loads":
            self._work().loaded += size
        else:
            self._work().stored += size
        return original(*args)

    def _dot(self, original: Operation, a: Any, b: Any, *rest: object) -> TensorHandle:
        self._work().flops += 2 * a.data.size * b.data.shape[-1]
        return original(a, b, *rest)

    def _derive(self, original: Operation, *args: object) -> TensorHandle:
        result = original(*args)
        if result.dtype.scalar.is_ptr():
            source = next(arg for arg in args if isinstance(arg, TensorHandle))
            result.attr["owners"] = self._owners(source)
        return result

    def _work(self) -> Work:
        return self.launch.programs[self.builder.grid_idx]

    def _owners(self, pointer: TensorHandle) -> list[Tensor]:
        owners: list[Tensor] | None = pointer.attr.get("owners")
        if owners:
            return owners
        address = int(pointer.data.flat[0])
        starting_there = [tensor for tensor in self.tensors if tensor.data_ptr() == address]
        # A block pointer, or one that was cast or selected, has lost its origin.
        return starting_there or self.tensors


def _holds(tensor: Tensor, addresses: Addresses) -> bool:
    """Return whether all are elements of `tensor`. The gaps of a strided view are outside it."""
    rest = addresses - tensor.data_ptr()
    inside = (rest >= 0) & (tensor.numel() > 0)
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    for stride, size in axes:
        if stride and size > 1:
            index, rest = np.divmod(rest, stride * tensor.element_size())
            inside &= index < size
    return bool((inside & (rest == 0)).all())


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, TensorDescriptor):
        yield argument.base
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)


def _joined(parts: list[Addresses]) -> Addresses:
    return np.concatenate([np.empty(0, np.int64), *parts])


def bytes_moved(trace: Trace) -> int:
    return trace.total("loaded") + trace.total("stored")


def balance(trace: Trace, sms: int = H100_SMS) -> float:
    """Return the mean work per SM over the busiest SM's. It is a count, not a timing.

    Programs take the first free SM in launch order, and each costs the bytes that it moves. A
    launch starts when the one before it has ended.
    """
    makespan = 0
    for launch in trace.launches:
        free_at = [0] * sms
        # A GPU starts programs with the grid's first axis changing fastest.
        for program in sorted(launch.programs, key=lambda ids: ids[::-1]):
            work = launch.programs[program]
            heapq.heapreplace(free_at, free_at[0] + work.loaded + work.stored)
        makespan += max(free_at)
    return bytes_moved(trace) / sms / makespan
