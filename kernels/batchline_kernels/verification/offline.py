"""Compiles what a launcher would launch, for a GPU that is not there.

Call the launchers with tensors on the "meta" device, in a process where the interpreter is off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel


class Gpu(NamedTuple):
    target: GPUTarget
    sms: int
    shared_bytes: int  # the most that one program may use


MAX_THREADS = 1024  # of a program
GPUS = {
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), sms=108, shared_bytes=163 * 1024),
    "sm_89": Gpu(GPUTarget("cuda", 89, 32), sms=128, shared_bytes=99 * 1024),
    "sm_90": Gpu(GPUTarget("cuda", 90, 32), sms=132, shared_bytes=227 * 1024),
    "sm_100": Gpu(GPUTarget("cuda", 100, 32), sms=148, shared_bytes=227 * 1024),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), sms=304, shared_bytes=64 * 1024),
}


class AbsentDriver:
    """As much of a Triton driver as compiling and loading need. A subclass adds `launcher_cls`."""

    def __init__(self, arch: str, device: str) -> None:
        self.arch = arch
        self.device = device
        self.utils = self  # where Triton's drivers keep get_device_properties

    def get_current_device(self) -> str:
        return self.device  # Triton keeps its compiled kernels per device

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUS[self.arch].target

    def get_device_properties(self, index: int | None) -> dict[str, int]:
        gpu = GPUS[self.arch]
        return {"multiprocessor_count": gpu.sms, "max_shared_mem": gpu.shared_bytes}

    def load_binary(self, name: str, *_: object) -> tuple[str, str, int, int, int]:
        """Return a module and a function, the registers and spills, and the most threads."""
        return name, name, 0, 0, MAX_THREADS

    def unload_module(self, module: str) -> None:
        """Do nothing, since nothing was loaded onto a device."""


@contextmanager
def compiling_for(arch: str, device: str | None = None) -> Iterator[list[CompiledKernel]]:
    """Make the block's launches compile and not run, and yield a list of the compiled kernels."""
    compiled: list[CompiledKernel] = []
    run = triton.JITFunction.run

    def compile_only(function: triton.JITFunction, *args: object, **kwargs: object) -> None:
        kwargs["warmup"] = True
        compiled.append(run(function, *args, **kwargs))

    with (
        patch.object(triton.runtime.driver, "_active", AbsentDriver(arch, device or arch)),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled


@contextmanager
def compiled_forms(arch: str) -> Iterator[set[tuple[str, str]]]:
    """Yield the name and cache key of each form that the block would compile, compiling none."""
    forms = set()

    def note(function: triton.JITFunction, key: str, *_: object) -> None:
        forms.add((function.__name__, key))

    fresh_device = f"{arch}, with nothing compiled"
    with compiling_for(arch, fresh_device), patch.object(triton.JITFunction, "_do_compile", note):
        yield forms
