"""Compiles what a launcher would launch, for a GPU that is not there, and reads the machine code.

Call the launchers with tensors on the "meta" device, in a process where the interpreter is off.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget


class Gpu(NamedTuple):
    target: Any
    sms: int
    shared_bytes: int  # the most that one program may use


GPUS = {
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm_89": Gpu(GPUTarget("cuda", 89, 32), 128, 99 * 1024),
    "sm_90": Gpu(GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm_100": Gpu(GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
}


class Evidence(NamedTuple):
    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instruction: str
    async_load_bits: int  # the widest asynchronous copy from global memory; 0 if there is none
    load_bits: int  # the widest ordinary load from global memory
    kv_async: bool  # every 16-bit tile that a loop reads comes by an asynchronous copy
    instructions: int


class _AbsentDriver:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"multiprocessor_count": GPUS[arch].sms}
        )

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps its compiled kernels per device

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUS[self.arch].target


@contextmanager
def compiling_for(arch: str) -> Iterator[list[Any]]:
    """Within the block a launch compiles and does not run. Yields the compiled kernel of each launch."""
    compiled: list[Any] = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(run(function, *args, **(kwargs | {"warmup": True})))

    with (
        patch.object(triton.runtime.driver, "_active", _AbsentDriver(arch)),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled


def read_evidence(kernel: Any) -> Evidence:
    return _read_amd(kernel) if "amdgcn" in kernel.asm else _read_nvidia(kernel)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _first_found(names: tuple[str, ...], code: str) -> str:
    return next((name for name in names if name in code), "none")


def _read_nvidia(kernel: Any) -> Evidence:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage, code = (
            subprocess.run(
                [tool.path, flag, file.name], capture_output=True, text=True, check=True
            ).stdout
            for tool, flag in ((tools.cuobjdump, "-res-usage"), (tools.nvdisasm, "-c"))
        )

    def widest(instruction: str) -> int:
        found = re.findall(rf"\b{instruction}\.\S*", code)
        return max(
            (next((n for n in (128, 64, 16) if re.search(rf"\.U?{n}\b", x)), 32) for x in found),
            default=0,
        )

    # Q is read once, before the loops. Any other synchronous load of a 16-bit tile is K or V.
    synchronous_tiles = re.findall(
        r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<b?f16>", kernel.asm["ttgir"]
    )
    return Evidence(
        registers=_number(r"REG:(\d+)", usage),
        spill_bytes=_number(r"STACK:(\d+)", usage),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=_first_found(("UTCHMMA", "HGMMA", "HMMA"), code),
        async_load_bits=widest("LDGSTS"),
        load_bits=widest("LDG"),
        kv_async=len(synchronous_tiles) <= 1
        and "async_copy_global_to_local" in kernel.asm["ttgir"],
        instructions=len(re.findall(r"^\s+/\*[0-9a-f]+\*/", code, re.MULTILINE)),
    )


def _read_amd(kernel: Any) -> Evidence:
    code = kernel.asm["amdgcn"]
    widths = [
        32 * int(words or 1)
        for words in re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", code)
    ]
    return Evidence(
        registers=_number(r"\.vgpr_count:\s+(\d+)", code),
        spill_bytes=4 * _number(r"\.vgpr_spill_count:\s+(\d+)", code),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=_first_found(("v_mfma",), code),
        async_load_bits=0,
        load_bits=max(widths, default=0),
        kv_async=False,
        instructions=len(re.findall(r"^\t[sv]_", code, re.MULTILINE)),
    )
