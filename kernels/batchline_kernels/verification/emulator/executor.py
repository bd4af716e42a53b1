"""Runs a grid's programs one after another, and each program's threads together where it can."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from batchline_kernels.verification.emulator import (
    arithmetic,
    control,
    tensor_cores,
    tma,
    transfers,
)
from batchline_kernels.verification.emulator.block import EXITED, Access, Action, Rule, ThreadBlock
from batchline_kernels.verification.emulator.clocks import warps_of
from batchline_kernels.verification.emulator.counts import Counts
from batchline_kernels.verification.emulator.memory import Memory
from batchline_kernels.verification.emulator.ptx import Kernel, KernelFault, Unsupported
from batchline_kernels.verification.emulator.races import check_programs, check_threads
from batchline_kernels.verification.emulator.registers import Array, Lanes

RULES = [*arithmetic.RULES, *transfers.RULES, *control.RULES, *tensor_cores.RULES, *tma.RULES]
PASSES_BETWEEN_LOOP_CHECKS = 256


class Step(NamedTuple):
    """An instruction that is ready to run."""

    rule: Rule
    action: Action
    guard: Array | None


class Executor:
    """Launches one parsed kernel, and keeps its decoded instructions between launches."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.block = ThreadBlock(kernel)
        self._steps: dict[int, Step] = {}  # decoded when first reached
        self._joins = set(kernel.labels.values())
        self._executed: Counter[str] = Counter()  # by pipe, once for each warp

    def launch(
        self, grid: tuple[int, ...], parameters: list[int], memory: Memory, counts: Counts | None
    ) -> None:
        names = [*self.kernel.parameters, "%nctaid.x", "%nctaid.y", "%nctaid.z"]
        for name, value in zip(names, [*parameters, *grid], strict=True):
            self.block.registers[name].fill(value % 2**64)
        self._executed = counts.instructions if counts else Counter()
        global_accesses: list[Access] = []
        for z, y, x in product(*map(range, grid[::-1])):
            self.block.start(memory, program=(x, y, z))
            with _located(f"{self.kernel.name}, program {x, y, z}"), np.errstate(all="ignore"):
                accesses = self._run_program()
            global_accesses += [access for access in accesses if not access.shared]
            if counts:
                counts.add(accesses)
        with _located(self.kernel.name):
            check_programs(global_accesses)

    def _run_program(self) -> list[Access]:
        block = self.block
        self._passes: Counter[int] = Counter()
        self._snapshots: dict[int, bytes] = {}
        try:
            while self._run_lowest_pc():
                pass
        except (KernelFault, Unsupported) as error:
            raise type(error)(f"{error}\n  by {block.instruction}") from None
        finally:  # a race comes first, since it may be the cause of another fault
            accesses, block.accesses = block.accesses, []
            check_threads(accesses)
        waits = Counter((block.pcs - block.parked).tolist())
        if waits.keys() != {EXITED}:
            lines = [
                f"\n  {threads} threads wait in {self.kernel.instructions[pc]}"
                for pc, threads in waits.items()
                if pc != EXITED
            ]
            raise KernelFault(f"deadlock: no thread can go on{''.join(lines)}")
        tma.check_stores_are_done(block, accesses)
        return accesses

    def _run_lowest_pc(self) -> bool:
        """Run the threads that are furthest behind, so that those which parted meet again."""
        block = self.block
        for pc in sorted(set(block.pcs[~block.parked].tolist()) - {EXITED}):
            ready = whole_groups((block.pcs == pc) & ~block.parked, self._step(pc).rule.together)
            if ready.any():
                self._check_progress(pc)
                self._run_basic_block(pc, ready)
                return True
        return False

    def _run_basic_block(self, pc: int, ready: Array) -> None:
        """Run a mask of threads up to their next branch, barrier or label."""
        block = self.block
        threads = block.threads[ready]
        is_range = threads[-1] - threads[0] + 1 == len(threads)
        lanes: Lanes = slice(threads[0], threads[-1] + 1) if is_range else threads  # for speed
        warps = len(warps_of(threads))
        whole = {1}  # the sizes of group that these threads are known to fill
        while True:
            rule, action, guard = self._steps.get(pc) or self._step(pc)
            if rule.together not in whole:
                if (whole_groups(ready, rule.together) != ready).any():
                    block.pcs[lanes] = pc  # they wait here for the rest of their warp
                    return
                whole.add(rule.together)
            op = block.instruction = self.kernel.instructions[pc]
            self._executed[rule.pipe] += warps
            pc += 1
            is_last = rule.pipe in ("branch", "barrier") or pc in self._joins
            if is_last:
                block.pcs[lanes] = pc
            active = lanes if guard is None else threads[guard[lanes] != op.negated]
            if isinstance(active, slice) or len(active):
                if block.wgmmas:
                    tensor_cores.check_registers_are_free(block, op, active)
                action(active)
            if is_last:
                return

    def _step(self, pc: int) -> Step:
        if pc not in self._steps:
            op = self.block.instruction = self.kernel.instructions[pc]
            rule, groups = find_rule(op.opcode)
            guard = self.block.registers[op.guard].view(bool) if op.guard else None
            self._steps[pc] = Step(rule, rule.build(self.block, op, *groups), guard)
        return self._steps[pc]

    def _check_progress(self, pc: int) -> None:
        """Fail if a pass of a loop changed no register, as when it polls for a later program."""
        self._passes[pc] += 1
        since_check = self._passes[pc] % PASSES_BETWEEN_LOOP_CHECKS
        if since_check < 2 and self._passes[pc] > 1:
            state = b"".join(map(bytes, [self.block.pcs, *self.block.registers.arrays.values()]))
            if since_check and self._snapshots[pc] == state:
                self.block.instruction = self.kernel.instructions[pc]
                raise KernelFault("deadlock: a loop repeats with nothing changed")
            self._snapshots[pc] = state


@cache
def find_rule(opcode: str) -> tuple[Rule, tuple[str | None, ...]]:
    """Return an opcode's rule, and the groups of its pattern."""
    for rule in RULES:
        if match := re.fullmatch(rule.pattern, opcode):
            return rule, match.groups()
    raise Unsupported(f"the emulator lacks {opcode}")


def whole_groups(threads: Array, size: int) -> Array:
    """Keep, in a mask of threads, the groups of `size` that it holds whole."""
    if size == 1:
        return threads
    counts = np.add.reduceat(threads, np.arange(0, len(threads), size), dtype=int)
    return np.repeat(counts == size, size)[: len(threads)]


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except (KernelFault, Unsupported) as error:
        raise type(error)(f"{place}: {error}") from None
