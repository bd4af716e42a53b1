"""Watches Triton's interpreter: counts bytes and FLOPs per program, and checks every address."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from batchline_kernels.verification.quick_interpreter import quick_launches

Addresses = NDArray[np.int64]
Mask = NDArray[np.bool_]
ProgramId = tuple[int, ...]
Operation = Callable[..., TensorHandle]  # a method of the interpreter's builder

OPERATIONS_ON_POINTERS = ("create_addptr", "create_splat", "create_broadcast", "create_expand_dims")


class MemoryFault(AssertionError):
    pass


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
        """The sum over all programs of a field of `Work`."""
        total = 0
        for launch in self.launches:
            total += sum(getattr(work, counter) for work in launch.programs.values())
        return total

    def assert_written(self, output: Tensor) -> None:
        """Every element of a contiguous output was stored by some program."""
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

    with patch.object(interpreter.GridExecutor, "__call__", traced), quick_launches():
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
        self.stores: defaultdict[ProgramId, list[Addresses]] = defaultdict(list)
        self.loads: defaultdict[ProgramId, list[Addresses]] = defaultdict(list)
        self.synchronises = False  # by atomics, after which a program may read another's stores
        self.fault: MemoryFault | None = None
        trace.launches.append(self.launch)

    @contextmanager
    def installed(self) -> Iterator[None]:
        hooks: dict[str, Operation] = {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": self._atomic_update,
            "create_atomic_cas": self._atomic_swap,
            "create_dot": self._dot,
        }
        if self.trace.checks:
            hooks |= dict.fromkeys(OPERATIONS_ON_POINTERS, self._derive)
        with ExitStack() as stack:
            for name, hook in hooks.items():
                original = getattr(self.builder, name)
                stack.enter_context(patch.object(self.builder, name, partial(hook, original)))
            yield

    def finish(self) -> None:
        per_program = [np.unique(_joined(stores)) for stores in self.stores.values()]
        self.trace.written += per_program
        everything = _joined(per_program)
        if len(np.unique(everything)) < len(everything):
            raise MemoryFault(f"{self.launch.kernel}: two programs write one address")
        if len(everything) and not self.synchronises:
            self._refuse_reads_of_others(np.sort(everything))

    def _refuse_reads_of_others(self, written: Addresses) -> None:
        """The interpreter runs programs in order, so such a race would give the right result."""
        for program, loads in self.loads.items():
            loaded = _joined(loads)
            loaded = loaded[(loaded >= written[0]) & (loaded <= written[-1])]
            shared = loaded[written[np.searchsorted(written, loaded)] == loaded]
            if len(shared) and not np.isin(shared, _joined(self.stores.get(program, []))).all():
                raise MemoryFault(
                    f"{self.launch.kernel}: program {program} loads what another program stores"
                )

    def _load(
        self,
        original: Operation,
        pointer: TensorHandle,
        mask: TensorHandle,
        *rest: object,
    ) -> TensorHandle:
        addresses = self._access("loads", pointer, _mask_array(mask))
        self._work().loaded += _bytes(addresses, pointer)
        if self.trace.checks:
            self.loads[self.builder.grid_idx].append(addresses)
        return original(pointer, mask, *rest)

    def _store(
        self,
        original: Operation,
        pointer: TensorHandle,
        value: TensorHandle,
        mask: TensorHandle,
        *rest: object,
    ) -> TensorHandle:
        addresses = self._access("stores", pointer, _mask_array(mask))
        self._work().stored += _bytes(addresses, pointer)
        if self.trace.checks:
            self.stores[self.builder.grid_idx].append(addresses)
        return original(pointer, value, mask, *rest)

    def _atomic_update(
        self,
        original: Operation,
        operation: object,
        pointer: TensorHandle,
        value: TensorHandle,
        mask: TensorHandle,
        *rest: object,
    ) -> TensorHandle:
        self._atomic(pointer, mask.data)
        return original(operation, pointer, value, mask, *rest)

    def _atomic_swap(
        self, original: Operation, pointer: TensorHandle, *rest: object
    ) -> TensorHandle:
        self._atomic(pointer, mask=np.array(True))
        return original(pointer, *rest)

    def _atomic(self, pointer: TensorHandle, mask: Mask) -> None:
        addresses = self._access("updates", pointer, mask)
        self._work().stored += _bytes(addresses, pointer)
        self.synchronises = True
        if self.trace.checks:
            self.trace.written.append(addresses)

    def _dot(
        self,
        original: Operation,
        a: TensorHandle,
        b: TensorHandle,
        *rest: object,
    ) -> TensorHandle:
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

    def _access(self, verb: str, pointer: TensorHandle, mask: Mask) -> Addresses:
        live = np.broadcast_to(mask.astype(bool), pointer.data.shape)
        addresses: Addresses = pointer.data[live].astype(np.int64)
        if not self.trace.checks:
            return addresses
        if not any(_holds(owner, addresses) for owner in self._owners(pointer)):
            self.fault = MemoryFault(
                f"{self.launch.kernel}: program {self.builder.grid_idx} {verb} outside its tensor"
            )
            raise self.fault
        return addresses


def _holds(tensor: Tensor, addresses: Addresses) -> bool:
    """Whether all are elements of `tensor`. The gaps of a strided view are outside it."""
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


def _mask_array(mask: TensorHandle | Mask) -> Mask:
    """A block pointer's mask is a bare array."""
    array: Mask = mask.data if isinstance(mask, TensorHandle) else mask
    return array


def _bytes(addresses: Addresses, pointer: TensorHandle) -> int:
    bits: int = pointer.get_element_ty().primitive_bitwidth
    return len(addresses) * bits // 8


def _joined(parts: list[Addresses]) -> Addresses:
    return np.concatenate([np.empty(0, np.int64), *parts])
