"""Counts what every program of a large launch executes and touches, without doing its arithmetic.

Only the slice of the PTX that decides branches and addresses is run, with the threads of many
programs as the lanes of one array. Integers are stored, as a later launch may follow them. Where
a branch or an address turns out to need more, the slice grows and the count starts again.
"""

import re
import time
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from batchline_kernels.verification.emulator import slices, tma
from batchline_kernels.verification.emulator.block import (
    ATOMIC_UPDATE,
    EXITED,
    WRITE,
    Action,
    ThreadBlock,
)
from batchline_kernels.verification.emulator.clocks import THREAD
from batchline_kernels.verification.emulator.counts import SECTOR_BYTES
from batchline_kernels.verification.emulator.executor import find_rule, whole_groups
from batchline_kernels.verification.emulator.footprint import Footprint, NeedsValues
from batchline_kernels.verification.emulator.memory import TAG_SHIFT, Memory
from batchline_kernels.verification.emulator.ptx import (
    Instruction,
    Kernel,
    KernelFault,
    Unsupported,
)
from batchline_kernels.verification.emulator.registers import SHARED_BASE, WARP, Array, Lanes

LANES = 2**14  # with more, the registers fall out of a CPU's caches
MAX_WRITERS = 255  # kinds of store to shared memory that are told apart
NAMED_BARRIERS = 16
# What is counted for each program. Instructions count once for every warp.
COLUMNS = WARPS, MATRIX, EXPONENTIALS, BARRIERS, INSTRUCTIONS, FLOPS, BYTES = range(7)
BARRIER = re.compile(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)")
READS_SHARED = re.compile(r"(?:ld|atom)\..*shared|ldmatrix|wgmma\.mma|tensormap")


class LaunchCensus(NamedTuple):
    kernel: str
    cubin: str  # the path of its machine code
    programs: Array  # (programs in launch order, COLUMNS)
    in_code: Array  # COLUMNS, with each instruction counted once
    may_overlap: bool  # with the launch before or after it


class Transfer(NamedTuple):
    """Where an instruction touches global memory, and where it writes shared memory."""

    in_global: list[str]  # the operand with the address; empty if there is none
    to_shared: list[str]
    width: int  # bytes for each thread
    writes_global: bool
    also_needs: list[str]  # to tell which bytes are touched


def _transfer(op: Instruction) -> Transfer | None:
    opcode, operands = op.opcode, op.operands
    if opcode.startswith("cp.async.bulk.tensor"):
        stores = ".bulk_group" in opcode
        box, buffer = operands[:2] if stores else operands[1::-1]
        return Transfer(box[:1], [] if stores else buffer, 0, stores, box)
    if opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return Transfer(operands[1], operands[0], int(operands[2][0], 0), False, operands[:4][-1])
    if opcode.startswith("stmatrix"):
        return Transfer([], operands[0], 16, False, [])
    found = re.fullmatch(r"(ld|st|atom|red)\..*?(?:v(\d)\.)?[a-z]+(\d+)(x2)?", opcode)
    if not found or ".param" in opcode or (found[1] == "ld" and ".shared" in opcode):
        return None
    address = operands[found[1] in ("ld", "atom")]
    width = int(found[2] or 1) * int(found[3]) // (4 if found[4] else 8)
    if ".shared" in opcode:
        return Transfer([], address, width, False, [])
    return Transfer(address, [], width, found[1] != "ld", [])


def _tally(op: Instruction) -> Array:
    """Return what one warp adds to each column by executing an instruction."""
    row = np.zeros(len(COLUMNS), np.int64)
    row[INSTRUCTIONS] = 1
    if op.guard:
        return row
    if shape := re.search(r"mma.*\.m\d+n(\d+)k(\d+)", op.opcode):
        row[MATRIX] = 1
        row[FLOPS] = 2 * 16 * int(shape[1]) * int(shape[2])  # a warp has 16 rows
    row[EXPONENTIALS] = op.opcode.startswith("ex2")
    row[BARRIERS] = bool(BARRIER.match(op.opcode))
    return row


class Census:
    """The counts of one call's launches."""

    def __init__(self, seconds: float, computed_launches: int = 0) -> None:
        self.launches: list[LaunchCensus] = []
        self.footprint = Footprint()
        self.deadline = time.process_time() + seconds
        self.computed_launches = computed_launches  # the first so many store all their values

    def launch(
        self,
        slicer: "Slicer",
        grid: tuple[int, ...],
        parameters: list[int],
        tensors: list[tuple[str, Tensor]],
    ) -> None:
        computes_all = len(self.launches) < self.computed_launches
        stored = {
            index: tensors[(value >> TAG_SHIFT) - 1][1]
            for index, value in enumerate(parameters)
            if 0 < value >> TAG_SHIFT <= len(tensors)
        }
        stored = {
            i: each for i, each in stored.items() if computes_all or not each.is_floating_point()
        }
        updated = [stored[index] for index in slicer.updated_parameters & stored.keys()]
        before = [tensor.clone() for tensor in updated]
        while True:
            try:
                programs = slicer.slice(frozenset(stored), prod(grid)).run(
                    self, grid, parameters, tensors
                )
                break
            except _NeedsWriter as needs:
                slicer.add_writer(needs.writer)
                for tensor, saved in zip(updated, before, strict=True):
                    tensor.copy_(saved)
        kernel = slicer.kernel
        may_overlap = any(op.opcode.startswith("griddepcontrol") for op in kernel.instructions)
        self.launches.append(
            LaunchCensus(kernel.name, slicer.cubin, programs, slicer.in_code, may_overlap)
        )


class _NeedsWriter(Exception):
    """The slice reads shared memory that a store outside it wrote."""

    def __init__(self, writer: int) -> None:
        self.writer = writer


class Slicer:
    """Slices one kernel, and remembers which of its stores to shared memory proved to be needed."""

    def __init__(self, kernel: Kernel, cubin: str, shared_bytes: int) -> None:
        self.kernel = kernel
        self.cubin = cubin
        self.shared_bytes = shared_bytes
        code = kernel.instructions
        self.tallies = np.array([_tally(op) for op in code])
        self.in_code = self.tallies.sum(axis=0)
        self._detours = slices.detours(kernel)
        for skipped in self._detours.values():  # which may run, or not
            self.tallies[skipped, EXPONENTIALS] = 0
        self.transfers = {pc: found for pc, op in enumerate(code) if (found := _transfer(op))}
        self._dependences = slices.Dependences(kernel)
        self._targets = {
            pc: self._dependences.parameters(transfer.in_global[0])
            for pc, transfer in self.transfers.items()
            if transfer.writes_global
        }
        self.updated_parameters: set[int] = set().union(*self._targets.values())
        # The stores of one opcode and line of source are one writer. Zero is any in the slice.
        kinds: dict[str, int] = {}
        self.writers = {
            pc: 1 + kinds.setdefault(str(code[pc]), len(kinds)) % MAX_WRITERS
            for pc, transfer in self.transfers.items()
            if transfer.to_shared
        }
        self._needed_writers: set[int] = set()
        self._last: tuple[object, _Slice] | None = None

    def add_writer(self, writer: int) -> None:
        self._needed_writers.add(writer)
        self._last = None

    def slice(self, stored: frozenset[int], programs: int) -> "_Slice":
        """Return a slice that computes what is stored through these parameters."""
        together = max(1, min(programs, LANES // self.kernel.threads))
        if self._last is None or self._last[0] != (stored, together):
            self._last = (stored, together), _Slice(self, *self._needed(stored), together)
        return self._last[1]

    def _needed(self, stored: frozenset[int]) -> tuple[set[int], bool]:
        """Return the instructions to run, and whether any of them reads shared memory."""
        code = self.kernel.instructions
        whole = {pc for pc, targets in self._targets.items() if targets & stored}
        whole |= {pc for pc, writer in self.writers.items() if writer in self._needed_writers}
        whole |= {
            pc
            for pc, op in enumerate(code)
            if op.opcode.startswith(("bra", "brx", "ret", "exit", "tensormap"))
            or BARRIER.match(op.opcode)
        }
        whole -= self._detours.keys()
        registers = [name for pc in whole for name in slices.inputs(code[pc])]
        for pc, transfer in self.transfers.items():
            if transfer.in_global:
                registers += transfer.in_global + transfer.also_needs + slices.guard(code[pc])
        needed = self._dependences.slice(registers)
        reads_shared = False
        while True:
            registers = []
            if not reads_shared and any(
                READS_SHARED.match(code[pc].opcode) for pc in needed | whole
            ):
                reads_shared = True
                for pc in self.writers:
                    registers += self.transfers[pc].to_shared + slices.guard(code[pc])
            for pc, skipped in self._detours.items():
                if pc not in whole and not needed.isdisjoint(skipped):
                    whole.add(pc)
                    registers += slices.guard(code[pc])
            if not registers:
                return whole | needed, reads_shared
            needed |= self._dependences.slice(registers)


class _Run(NamedTuple):
    """Instructions that follow one another, up to a branch, a barrier or a label."""

    steps: list[tuple[Instruction, Action, Array | None]]  # each with its guard
    tally: Array
    end: int
    together: int  # threads that must reach it together
    is_last: bool  # threads may part or meet after it


class _Slice(ThreadBlock):
    """Runs the needed instructions of several programs, as one block with all their threads."""

    def __init__(self, slicer: Slicer, needed: set[int], reads_shared: bool, programs: int) -> None:
        self._size = size = slicer.kernel.threads
        super().__init__(slicer.kernel._replace(threads=programs * size))
        self._slicer = slicer
        self._needed = needed
        self._reads_shared = reads_shared
        self._owners = self.threads // size  # each thread's program
        self._shared_stride = SHARED_BASE * (2 + slicer.shared_bytes // SHARED_BASE)
        self._shared_offsets = self._owners * self._shared_stride
        self._joins = set(self.kernel.labels.values())
        self._runs: dict[int, _Run] = {}
        self.registers["%tid.x"][:] %= size
        self.registers["%warpid"][:] %= size // WARP
        self.registers["%ntid.x"].fill(size)

    def run(
        self,
        census: Census,
        grid: tuple[int, ...],
        parameters: list[int],
        tensors: list[tuple[str, Tensor]],
    ) -> Array:
        self._census = census
        self._allocations = [census.footprint.of(tensor) for _, tensor in tensors]
        names = [*self.kernel.parameters, "%nctaid.x", "%nctaid.y", "%nctaid.z"]
        for name, value in zip(names, [*parameters, *grid], strict=True):
            self.registers[name].fill(value % 2**64)
        together = len(self.threads) // self._size
        memory = Memory(tensors, together * self._shared_stride)
        counts = np.zeros((prod(grid) + together, len(COLUMNS)), np.int64)
        counts[:, WARPS] = self._size // WARP
        for first in range(0, prod(grid), together):
            self.start(memory, program=(0, 0, 0))
            index = first + self._owners
            # Programs that share their first id tend to be equally long, so those run together.
            for axis, ids in zip("xyz", np.unravel_index(index % prod(grid), grid), strict=True):
                self.registers[f"%ctaid.{axis}"][:] = ids
            self.pcs[index >= prod(grid)] = EXITED
            self.unfenced[:] = False
            self._counts = counts[first : first + together]
            self._last_writers = np.zeros(together * self._shared_stride, np.uint8)
            self._arrived = np.zeros((together, NAMED_BARRIERS), int)
            self._waits_at = np.zeros_like(self.threads)
            with np.errstate(all="ignore"):
                while self._run_lowest_pc():
                    if time.process_time() > census.deadline:
                        raise Unsupported(
                            f"{self.kernel.name} takes too long to count: try a smaller batch"
                        )
            if (self.pcs != EXITED).any():
                raise KernelFault(f"{self.kernel.name}: deadlock: no thread can go on")
        by_id = counts[: prod(grid)].reshape(*grid, len(COLUMNS))
        return by_id.transpose(2, 1, 0, 3).reshape(-1, len(COLUMNS))

    def _run_lowest_pc(self) -> bool:
        pcs = np.where(self.parked, EXITED, self.pcs)
        while (pc := int(pcs.min())) != EXITED:
            ready = pcs == pc
            by_program = ready.reshape(-1, self._size)
            programs = np.flatnonzero(by_program.all(axis=1))
            if len(programs) * self._size == np.count_nonzero(ready):
                self._run_programs(pc, ready, programs)
                return True
            run = self._run_at(pc)
            pcs[ready] = EXITED
            if (ready := whole_groups(ready, run.together)).any():
                # A warp that has parted counts nothing, so its counts are those of one path.
                warps = ready.reshape(len(by_program), -1, WARP).all(axis=2).sum(axis=1)
                self._counts += warps[:, None] * run.tally
                self._execute(run, *self._lanes(ready))
                self._arrive(self.kernel.instructions[run.end - 1], self.threads[ready])
                return True
        return False

    def _run_programs(self, pc: int, ready: Array, programs: Array) -> None:
        """Run whole programs up to their next branch. No barrier holds them."""
        lanes = self._lanes(ready)
        tally = np.zeros(len(COLUMNS), np.int64)
        while True:
            run = self._run_at(pc)
            self._execute(run, *lanes)
            tally += run.tally
            pc = run.end
            if run.is_last:
                self._counts[programs] += tally * (self._size // WARP)
                return

    def _lanes(self, ready: Array) -> tuple[Lanes, Array]:
        threads = self.threads[ready]
        is_range = threads[-1] - threads[0] + 1 == len(threads)
        return slice(threads[0], threads[-1] + 1) if is_range else threads, threads

    def _execute(self, run: _Run, lanes: Lanes, threads: Array) -> None:
        self.pcs[lanes] = run.end
        for self.instruction, action, guard in run.steps:
            if guard is None or (live := guard[lanes] != self.instruction.negated).all():
                action(lanes)
            elif live.any():
                action(threads[live])
        self.wgmmas.clear()

    def _arrive(self, op: Instruction, threads: Array) -> None:
        """If the instruction is a barrier, hold the threads until the rest of them have come."""
        if not (found := BARRIER.match(op.opcode)):
            return
        numbers = self.registers.reader(op.operands[0][0], "u32")(threads)
        size = op.operands[1][0] if op.operands[1:] else str(self._size)
        self._waits_at[threads] = numbers
        self.parked[threads] = found[1] == "sync"
        np.add.at(self._arrived, (self._owners[threads], numbers), 1)
        is_full = self._arrived >= self.registers.reader(size, "u32")(threads)[0]
        is_full[:, np.setdiff1d(range(NAMED_BARRIERS), numbers)] = False
        self.parked &= ~is_full[self._owners, self._waits_at]
        self._arrived[is_full] = 0

    def _run_at(self, start: int) -> _Run:
        if start not in self._runs:
            steps = []
            together = 1
            for pc in range(start, len(self.kernel.instructions)):
                op = self.kernel.instructions[pc]
                rule, groups = find_rule(op.opcode)
                together = max(together, rule.together)
                if action := self._action(pc, lambda: rule.build(self, op, *groups)):  # noqa: B023
                    steps.append(
                        (op, action, self.registers[op.guard].view(bool) if op.guard else None)
                    )
                is_last = rule.pipe == "branch" or pc + 1 in self._joins
                if is_last or BARRIER.match(op.opcode):
                    break
            tally = self._slicer.tallies[start : pc + 1].sum(axis=0)
            self._runs[start] = _Run(steps, tally, pc + 1, together, is_last)
        return self._runs[start]

    def _action(self, pc: int, build: Callable[[], Action]) -> Action | None:
        op = self.kernel.instructions[pc]
        transfer = self._slicer.transfers.get(pc)
        if pc not in self._needed:
            is_noted = transfer and (transfer.in_global or self._reads_shared)
            return self._noting(pc, transfer) if transfer and is_noted else None
        if op.opcode.startswith("mbarrier"):
            return lambda lanes: self.registers[op.operands[0][0]].__setitem__(lanes, True)
        if op.opcode.startswith("cp.async.bulk"):
            raise Unsupported(f"a branch or an address depends on what TMA copies, by {op}")
        return None if BARRIER.match(op.opcode) else build()

    def _noting(self, pc: int, transfer: Transfer) -> Action:
        """Return an action that notes which bytes a transfer touches, and moves none."""
        op = self.kernel.instructions[pc]
        writer = self._slicer.writers.get(pc) if self._reads_shared else None
        buffers = self.registers.address_reader(transfer.to_shared) if writer else None
        if not transfer.width:
            boxes = tma.box_reader(self, transfer.also_needs)

            def note_boxes(lanes: Lanes) -> None:
                for thread in self.threads[lanes].tolist():
                    _, elements, inside, width = boxes(thread)
                    owners = np.full(len(elements), thread)
                    self._touch(elements, width, owners, transfer.writes_global, computed=False)
                    if buffers and writer:
                        start = buffers(np.array([thread]))[0] + self._shared_offsets[thread]
                        self._last_writers[start : start + len(inside) * width] = writer

            return note_boxes

        pointers = self.registers.address_reader(transfer.in_global) if transfer.in_global else None
        sizes = (
            self.registers.reader(transfer.also_needs[0], "u32") if transfer.also_needs else None
        )
        rows = 8 * len(op.operands[1]) if op.opcode.startswith("stmatrix") else WARP

        def note(lanes: Lanes) -> None:
            if writer and buffers:
                given = (
                    lanes
                    if rows == WARP
                    else self.threads[lanes][self.threads[lanes] % WARP < rows]
                )
                self._note_writer(
                    buffers(given) + self._shared_offsets[given], transfer.width, writer
                )
            if sizes and not (live := sizes(lanes) > 0).all():
                lanes = self.threads[lanes][live]
            if pointers:
                threads = self.threads[lanes]
                self._touch(pointers(lanes), transfer.width, threads, transfer.writes_global, False)

        return note

    def _note_writer(self, addresses: Array, width: int, writer: int) -> None:
        cell = np.dtype(f"V{width}")
        self._last_writers.view(cell)[addresses // width] = np.full(width, writer, np.uint8).view(
            cell
        )

    def _touch(
        self, pointers: Array, width: int, threads: Array, writes: bool, computed: bool
    ) -> None:
        """Count an access to global memory, and add it to the footprint."""
        if not len(pointers):
            return
        low, high = int(pointers.min()), int(pointers.max())
        tag = low >> TAG_SHIFT
        if tag != high >> TAG_SHIFT:
            for part in (is_low := pointers >> TAG_SHIFT == tag, ~is_low):
                self._touch(pointers[part], width, threads[part], writes, computed)
            return
        if not 0 < tag <= len(self._allocations):
            raise Unsupported(f"{self.instruction} follows a pointer that is no argument's")
        allocation = self._allocations[tag - 1]
        base = tag << TAG_SHIFT
        if low - base < allocation.start or high - base + width > allocation.end:
            raise KernelFault(
                f"{self.kernel.name}: access outside its tensor, by {self.instruction}"
            )
        if writes and not computed:
            allocation.uncomputed_by = len(self._census.launches)
        elif computed and not writes and allocation.uncomputed_by is not None:
            raise NeedsValues(allocation.uncomputed_by)
        sectors = (pointers - (base + allocation.start)) >> SECTOR_BYTES.bit_length() - 1
        (allocation.written if writes else allocation.read)[sectors] = True
        ends = np.searchsorted(threads, np.arange(len(self._counts) + 1) * self._size)
        self._counts[:, BYTES] += width * (ends[1:] - ends[:-1])

    def access(
        self,
        kind: int,
        pointers: Array,
        width: int,
        threads: Array,
        shared: bool,
        stream: int = THREAD,
    ) -> tuple[Array, Array]:
        if not shared:
            self._touch(pointers, width, threads, kind >= ATOMIC_UPDATE, computed=True)
            return self.memory.rows(pointers & (2**TAG_SHIFT - 1), width, shared)
        addresses = pointers + self._shared_offsets[threads]
        if kind == WRITE:
            self._note_writer(addresses, width, writer=0)
        elif writer := self._last_writers.reshape(-1, width).take(addresses // width, 0).max():
            raise _NeedsWriter(int(writer))
        return self.memory.rows(addresses, width, shared)

    def narrow_last_access(self, width: int) -> None:
        """Do nothing, since no access is logged."""
