"""Watches Triton's interpreter: counts bytes and FLOPs per program, and checks every address."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter

Addresses = NDArray[np.int64]


class MemoryFault(AssertionError):
    pass


@dataclass
class Work:
    loaded: int = 0
    stored: int = 0
    flops: int = 0


@dataclass
class TracedLaunch:
    kernel: str
    programs: defaultdict[tuple[int, ...], Work] = field(default_factory=lambda: defaultdict(Work))


@dataclass
class Trace:
    checks: bool
    launches: list[TracedLaunch] = field(default_factory=list)
    written: list[Addresses] = field(default_factory=list)

    def total(self, counter: str) -> int:
        return sum(
            getattr(work, counter) for launch in self.launches for work in launch.programs.values()
        )

    def assert_written(self, output: Tensor) -> None:
        """Every element of a contiguous output was stored by some program."""
        wanted = output.data_ptr() + np.arange(output.numel()) * output.element_size()
        missing = np.setdiff1d(wanted, np.concatenate([np.empty(0, np.int64), *self.written]))
        if len(missing):
            raise MemoryFault(
                f"{len(missing)} of {output.numel()} output elements were never written"
            )


def _holds(tensor: Tensor, addresses: Addresses) -> NDArray[np.bool_]:
    """Which addresses are elements of `tensor`. The gaps of a strided view are outside it."""
    rest = addresses - tensor.data_ptr()
    inside = (rest >= 0) & (tensor.numel() > 0)
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride and size > 1:
            index, rest = np.divmod(rest, stride * tensor.element_size())
            inside &= index < size
    return np.asarray(inside & (rest == 0))


def _tensors(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)


class _Watcher:
    """Wraps the interpreter's memory operations for one launch.

    A pointer carries the arguments it may have come from, so an access that strays into a neighbouring
    tensor is caught too.
    """

    OPERATIONS_ON_POINTERS = (
        "create_addptr",
        "create_splat",
        "create_broadcast",
        "create_expand_dims",
    )

    def __init__(self, trace: Trace, kernel: str, arguments: tuple[Any, ...]) -> None:
        self.trace, self.launch = trace, TracedLaunch(kernel)
        self.builder = interpreter.interpreter_builder
        self.tensors = list(_tensors(arguments))
        self.stores: defaultdict[tuple[int, ...], list[Addresses]] = defaultdict(list)
        self.fault: MemoryFault | None = None
        trace.launches.append(self.launch)

    def install(self, stack: ExitStack) -> None:
        def wrap(name: str, hook: Any) -> None:
            original = getattr(self.builder, name)
            stack.enter_context(
                patch.object(self.builder, name, lambda *args: hook(original, *args))
            )

        wrap("create_masked_load", self._load)
        wrap("create_masked_store", self._store)
        wrap("create_dot", self._dot)
        for name in self.OPERATIONS_ON_POINTERS if self.trace.checks else ():
            wrap(name, self._derive)

    def _owners(self, pointer: Any) -> list[Tensor]:
        owners: list[Tensor] | None = pointer.attr.get("owners")
        return owners or [x for x in self.tensors if x.data_ptr() == int(pointer.data.flat[0])]

    def _derive(self, original: Any, *args: Any) -> Any:
        result = original(*args)
        if result.dtype.scalar.is_ptr():
            source = next(arg for arg in args if isinstance(arg, interpreter.TensorHandle))
            result.attr["owners"] = self._owners(source)
        return result

    def _access(self, verb: str, pointer: Any, mask: Any) -> tuple[Addresses, int]:
        addresses = pointer.data[np.broadcast_to(mask.data, pointer.data.shape)].astype(np.int64)
        if self.trace.checks and not any(_holds(x, addresses).all() for x in self._owners(pointer)):
            program = self.builder.grid_idx
            self.fault = MemoryFault(
                f"{self.launch.kernel}: program {program} {verb} outside its tensor"
            )
            raise self.fault
        return addresses, len(addresses) * pointer.get_element_ty().primitive_bitwidth // 8

    def _load(self, original: Any, pointer: Any, mask: Any, *rest: Any) -> Any:
        self.launch.programs[self.builder.grid_idx].loaded += self._access("loads", pointer, mask)[
            1
        ]
        return original(pointer, mask, *rest)

    def _store(self, original: Any, pointer: Any, value: Any, mask: Any, *rest: Any) -> Any:
        addresses, size = self._access("stores", pointer, mask)
        self.launch.programs[self.builder.grid_idx].stored += size
        if self.trace.checks:
            self.stores[self.builder.grid_idx].append(addresses)
        return original(pointer, value, mask, *rest)

    def _dot(self, original: Any, a: Any, b: Any, *rest: Any) -> Any:
        self.launch.programs[self.builder.grid_idx].flops += 2 * a.data.size * b.data.shape[-1]
        return original(a, b, *rest)

    def finish(self) -> None:
        per_program = [np.unique(np.concatenate(stores)) for stores in self.stores.values()]
        self.trace.written += per_program
        if per_program and len(np.unique(everything := np.concatenate(per_program))) < len(
            everything
        ):
            raise MemoryFault(f"{self.launch.kernel}: two programs write one address")


@contextmanager
def trace_launches(checks: bool = True) -> Iterator[Trace]:
    """Trace every interpreted launch in the block. With `checks`, a bad access raises before it happens."""
    trace, launch, patch_language = (
        Trace(checks),
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
    )

    def traced(executor: Any, *args: Any, **kwargs: Any) -> None:
        watcher = _Watcher(trace, executor.fn.__name__, (*args, *kwargs.values()))
        patched: dict[int, Any] = {}

        def patch_once(function: Any) -> Any:
            # The interpreter patches the language again for every device call: most of its run time.
            if id(function.__globals__) not in patched:
                patched[id(function.__globals__)] = patch_language(function)
            return patched[id(function.__globals__)]

        with ExitStack() as stack:
            stack.enter_context(patch.object(interpreter, "_patch_lang", patch_once))
            watcher.install(stack)
            try:
                launch(executor, *args, **kwargs)
            except interpreter.InterpreterError as error:
                raise watcher.fault or error from None
        watcher.finish()

    with patch.object(interpreter.GridExecutor, "__call__", traced):
        yield trace
