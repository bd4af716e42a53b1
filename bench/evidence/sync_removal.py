"""Removes a kernel's barriers, waits and fences one at a time, to see what the emulator catches."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import triton

from batchline_kernels.verification.emulator.executor import Executor
from batchline_kernels.verification.emulator.ptx import Instruction, Kernel, KernelFault

SYNC = re.compile(r"bar(rier)?\..*sync.*|.*wait.*|.*fence.*")


class Removal(NamedTuple):
    position: int  # among the kernel's instructions
    instruction: Instruction
    fault: str | None  # None if nothing was caught


def remove_each(name: str, run: Callable[[], object]) -> Iterator[Removal]:
    """Yield the fault of each removal. `run` must pass, and launch one form of the named kernel."""
    with _launching(name, edit=lambda kernel: kernel) as forms:
        run()
    (kernel,) = forms.values()
    for index, instruction in enumerate(kernel.instructions):
        if SYNC.fullmatch(instruction.opcode):
            yield Removal(index, instruction, fault_without(name, run, [index]))


def fault_without(name: str, run: Callable[[], object], indices: list[int]) -> str | None:
    def edit(kernel: Kernel) -> Kernel:
        instructions = list(kernel.instructions)
        for index in indices:
            removed = instructions[index]
            # An mbarrier's wait becomes one that succeeds at once, and any other does nothing.
            result = removed.operands[0] if "try_wait" in removed.opcode else ["_"]
            instructions[index] = removed._replace(opcode="mov.pred", operands=[result, ["1"]])
        return kernel._replace(instructions=instructions)

    try:
        with _launching(name, edit):
            run()
    except KernelFault as fault:
        return str(fault)
    return None


@contextmanager
def _launching(name: str, edit: Callable[[Kernel], Kernel]) -> Iterator[dict[str, Kernel]]:
    """Yield the forms of the named kernel that were launched, by their PTX."""
    driver = triton.runtime.driver.active
    load = driver.load
    forms: dict[str, Kernel] = {}

    def load_edited(ptx: str) -> Executor:
        executor: Executor = load(ptx)
        if executor.kernel.name != name:
            return executor
        forms[ptx] = executor.kernel
        return Executor(edit(executor.kernel))

    with patch.object(driver, "load", load_edited):
        yield forms
