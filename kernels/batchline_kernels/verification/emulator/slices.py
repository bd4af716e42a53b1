"""Finds the instructions of a kernel that others depend on, which compilers call a slice."""

import re
from collections import defaultdict
from collections.abc import Iterable

from batchline_kernels.verification.emulator.executor import find_rule
from batchline_kernels.verification.emulator.ptx import Instruction, Kernel

WITHOUT_RESULT = re.compile(
    r"st\.|stmatrix|red\.|cp\.|bar|bra|brx|ret|exit|fence|tensormap|setmaxnreg|griddepcontrol"
    r"|mbarrier\.(?:init|inval|expect_tx)|wgmma\.(?:fence|commit|wait)"
)


def results(op: Instruction) -> list[str]:
    return [] if WITHOUT_RESULT.match(op.opcode) else op.operands[0]


def guard(op: Instruction) -> list[str]:
    return [op.guard] if op.guard else []


def inputs(op: Instruction) -> list[str]:
    if op.opcode.startswith("mbarrier"):  # a wait's result is true in the end
        return guard(op)
    skipped = bool(results(op)) and not op.opcode.startswith("wgmma")  # which adds to its result
    return [name for operand in op.operands[skipped:] for name in operand] + guard(op)


def detours(kernel: Kernel) -> dict[int, range]:
    """Return the forward branches that only choose among arithmetic, each with that arithmetic.

    libdevice has these for special values. They depend on the data, and seldom matter to a slice.
    """
    code = kernel.instructions
    found = {}
    for start in (pc for pc, op in enumerate(code) if op.opcode.startswith("bra") and op.guard):
        pc, end = start, start + 1
        while pc < min(end, len(code)):
            if code[pc].opcode.startswith("bra"):
                if (target := kernel.labels[code[pc].operands[0][0]]) <= pc:
                    break
                end = max(end, target)
            elif find_rule(code[pc].opcode)[0].pipe not in ("alu", "fma", "sfu", "convert"):
                break
            pc += 1
        else:
            found[start] = range(start + 1, end)
    return found


class Dependences:
    """Follows registers back to every instruction that writes them, wherever that is."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._writers: defaultdict[str, list[int]] = defaultdict(list)
        for pc, op in enumerate(kernel.instructions):
            for name in results(op):
                self._writers[name].append(pc)

    def slice(self, registers: Iterable[str], through_loads: bool = True) -> set[int]:
        found: set[int] = set()
        pending = list(registers)
        while pending:
            for pc in self._writers.get(pending.pop(), ()):
                op = self._kernel.instructions[pc]
                is_load = op.opcode.startswith(("ld.", "atom")) and ".param" not in op.opcode
                if pc not in found and (through_loads or not is_load):
                    found.add(pc)
                    pending += inputs(op)
        return found

    def parameters(self, register: str) -> set[int]:
        """Return the indices of the parameters that a register is computed from, short of loads."""
        pcs = self.slice([register], through_loads=False)
        names = {name for pc in pcs for name in inputs(self._kernel.instructions[pc])}
        return {index for index, name in enumerate(self._kernel.parameters) if name in names}
