"""Finds, in the log of accesses, those whose result would depend on the GPU's timing."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import triton
from torch.torch_version import TorchVersion

from batchline_kernels.verification.emulator.block import (
    ATOMIC_READ,
    ATOMIC_UPDATE,
    READ,
    WRITE,
    Access,
)
from batchline_kernels.verification.emulator.clocks import (
    CP_ASYNC,
    FENCED,
    OWN,
    SYNCED,
    THREAD,
    WGMMA,
    agent,
)
from batchline_kernels.verification.emulator.ptx import KernelFault
from batchline_kernels.verification.emulator.registers import WARP, Array

VERBS = {READ: "reads", ATOMIC_READ: "reads", ATOMIC_UPDATE: "updates", WRITE: "writes"}
# Before 3.7.1 Triton puts no proxy fence after cp.async, so every pipelined kernel would fail.
LAST_FENCED_STREAM = CP_ASYNC if TorchVersion(triton.__version__) >= "3.7.1" else THREAD


class AccessLog:
    """Accesses as a table, with a row for each address, in the order that they ran."""

    def __init__(self, accesses: list[Access]) -> None:
        self.accesses = accesses
        sizes = [len(access.addresses) for access in accesses]
        self.number = np.repeat(np.arange(len(accesses)), sizes)  # each row's access
        self.addresses = np.concatenate([access.addresses for access in accesses])
        self.threads = np.concatenate([access.threads for access in accesses])
        self.is_atomic = np.isin(self.column("kind"), (ATOMIC_READ, ATOMIC_UPDATE))

    def column(self, name: str) -> Array:
        return np.array([getattr(access, name) for access in self.accesses])[self.number]

    def describe(self, row: int) -> str:
        access = self.accesses[self.number[row]]
        return f"thread {self.threads[row]} {VERBS[access.kind]} it by {access.instruction}"

    def conflicts(self) -> Iterator[tuple[Array, Array]]:
        """Yield rows in pairs, earlier and later, that touch the same byte and must be ordered.

        Each access is paired with the write before it, or with -1 if there is none, and each
        read with the write after it. Order among these implies it among all the others.
        """
        # Cut memory wherever an access begins or ends, so that each covers whole cells.
        ends = self.addresses + self.column("width")
        cuts = np.unique(np.concatenate([self.addresses, ends]))
        first_cell = np.searchsorted(cuts, self.addresses)
        cell_counts = np.searchsorted(cuts, ends) - first_cell
        rows = np.repeat(np.arange(len(ends)), cell_counts)
        cells = np.arange(len(rows)) + (first_cell + cell_counts - np.cumsum(cell_counts))[rows]
        by_cell = np.argsort(cells, kind="stable")
        rows, cells = rows[by_cell], cells[by_cell]

        # Atomic updates conflict with stores as loads do, and with loads as stores do.
        kinds = self.column("kind")[rows]
        place = np.arange(len(rows))
        for first_writing_kind in (WRITE, ATOMIC_UPDATE) if ATOMIC_UPDATE in kinds else (WRITE,):
            is_write = kinds >= first_writing_kind
            before = np.maximum.accumulate(np.append(-1, np.where(is_write, place, -1)))[:-1]
            has_before = (before >= 0) & (cells[before] == cells)
            yield np.where(has_before, rows[before], -1), rows
            after = np.minimum.accumulate(np.where(is_write, place, place[-1])[::-1])[::-1]
            has_after = ~is_write & is_write[after] & (cells[after] == cells)
            yield rows[has_after], rows[after[has_after]]


def check_threads(accesses: list[Access]) -> None:
    """Fail if one program reads unwritten shared memory, or leaves two accesses unordered."""
    if not (accesses := _without_constant_reads(accesses)):
        return
    log = AccessLog(accesses)
    kind, stream, shared, time = map(log.column, ("kind", "stream", "shared", "time"))
    warp = log.threads // WARP
    # Many accesses share their clocks, so each distinct table is stacked once.
    tables = {id(access.known): access.known for access in accesses}
    table_numbers = {key: number for number, key in enumerate(tables)}
    table = np.array([table_numbers[id(access.known)] for access in accesses])[log.number]
    known = np.stack(list(tables.values()))  # (tables, warps, SYNCED to OWN, agents)
    agents = agent(stream, warp, warps=known.shape[1])

    for first, second in log.conflicts():
        unwritten = second[(first < 0) & shared[second] & (kind[second] == READ)]
        if len(unwritten):
            raise KernelFault(f"unwritten shared memory: {log.describe(unwritten.min())}")
        matters = (first >= 0) & (time[first] != time[second])
        matters &= ~(log.is_atomic[first] & log.is_atomic[second])
        first, second = first[matters], second[matters]

        done = known[table[second], warp[second], :, agents[first]] >= time[first, None]
        same_thread = log.threads[first] == log.threads[second]
        ordered = done[:, SYNCED] | (same_thread & (done[:, OWN] | (stream[first] == THREAD)))
        crosses_proxy = (stream[first] <= LAST_FENCED_STREAM) & (stream[second] >= WGMMA)
        needs_fence = crosses_proxy & shared[first] & (kind[second] == READ)
        wrong = np.flatnonzero(~ordered | (needs_fence & ~done[:, FENCED]))
        if len(wrong):
            pair = wrong[second[wrong].argmin()]
            if ordered[pair]:
                fault = "race: no fence.proxy.async comes between two accesses"
            elif stream[first[pair]] == THREAD:
                fault = "race: no barrier comes between two accesses"
            else:
                fault = "used before its wait: an asynchronous access may be unfinished"
            space = "shared" if shared[first[pair]] else "global"
            raise KernelFault(
                f"{fault} in {space} memory\n"
                f"  first {log.describe(first[pair])}\n  then {log.describe(second[pair])}"
            )


def check_programs(accesses: list[Access]) -> None:
    """Fail if programs conflict in global memory. Only atomics can order them, as in a lock."""
    if not (accesses := _without_constant_reads(accesses)):
        return
    log = AccessLog(accesses)
    time = log.column("time")
    numbers: dict[tuple[int, int, int], int] = {}
    program = np.array([numbers.setdefault(each.program, len(numbers)) for each in accesses])
    program = program[log.number]
    first_atomic = np.full(len(numbers), np.inf)
    last_atomic = np.zeros(len(numbers))
    np.minimum.at(first_atomic, program[log.is_atomic], time[log.is_atomic])
    np.maximum.at(last_atomic, program[log.is_atomic], time[log.is_atomic])

    for first, second in log.conflicts():
        matters = (first >= 0) & (program[first] != program[second])
        matters &= ~(log.is_atomic[first] & log.is_atomic[second])
        released = last_atomic[program[first]] >= time[first]
        acquired = first_atomic[program[second]] < time[second]
        wrong = np.flatnonzero(matters & ~(released & acquired))
        if len(wrong):
            lines = [
                f"\n  in program {accesses[log.number[row]].program}, {log.describe(row)}"
                for row in (first[wrong[0]], second[wrong[0]])
            ]
            raise KernelFault(f"race between programs for global memory{''.join(lines)}")


def _without_constant_reads(accesses: list[Access]) -> list[Access]:
    """Drop the reads of global memory that nothing writes, which are most and cannot race."""
    accesses = [access for access in accesses if len(access.addresses)]
    starts = np.array([access.addresses.min() for access in accesses])
    ends = np.array([access.addresses.max() + access.width for access in accesses])
    is_kept = np.array([access.shared or access.kind != READ for access in accesses], bool)
    # A read meets a write if one that starts before its end ends after its start.
    order = np.flatnonzero(is_kept)[np.argsort(starts[is_kept])]
    furthest = np.maximum.accumulate(np.append(0, ends[order]))
    is_kept |= furthest[np.searchsorted(starts[order], ends)] > starts
    return list(compress(accesses, is_kept))
