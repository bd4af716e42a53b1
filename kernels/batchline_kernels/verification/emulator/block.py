"""The state of one program, which CUDA calls a thread block, and the types that define rules."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchline_kernels.verification.emulator.clocks import THREAD, Clocks
from batchline_kernels.verification.emulator.memory import Memory
from batchline_kernels.verification.emulator.ptx import Instruction, Kernel, KernelFault
from batchline_kernels.verification.emulator.registers import WARP, Array, Lanes, Registers

READ, ATOMIC_READ, ATOMIC_UPDATE, WRITE = range(4)  # the last two change memory
EXITED = 2**30  # as a program counter

Action = Callable[[Lanes], None]


class Rule(NamedTuple):
    """One family of instructions. An opcode with a modifier that no pattern has is refused."""

    pattern: str
    # Makes the action, once, from the block, the instruction and the pattern's groups.
    build: Callable[..., Action]
    pipe: str  # what it is counted as. Only "branch" and "barrier" move or park threads
    together: int = 1  # threads that must reach it together: one, a warp or a warpgroup


class Access(NamedTuple):
    """One execution of an instruction that touches memory."""

    instruction: Instruction
    program: tuple[int, int, int]
    time: int
    known: Array  # `Clocks.known` at that time
    kind: int  # READ to WRITE
    stream: int
    shared: bool
    width: int  # bytes at each address
    addresses: Array
    threads: Array  # the thread that touched each address


class PendingWgmma(NamedTuple):
    """A wgmma that some warp has not yet waited for."""

    instruction: Instruction
    time: int
    warps: set[int]  # the warps that have not waited for it
    results: set[str]  # the registers that it writes
    inputs: set[str]  # the registers that it reads


@dataclass
class Barrier:
    clock: Array  # the merged clocks of the warps that have arrived
    arrived: int = 0  # counted in threads
    parked: list[Array] = field(default_factory=list)


@dataclass
class MBarrier(Barrier):
    expected: int = 0  # arrivals in each phase
    expected_bytes: int = 0  # the bytes of TMA loads that have yet to land in this phase
    phase: int = 0
    last_clock: Array | None = None  # the clock of the last completed phase


class ThreadBlock:
    """The registers, barriers and access log of the program that is running."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.registers = Registers(kernel)
        operands = (operand for each in kernel.instructions for operand in each.operands)
        self.mentions = Counter(name for operand in operands for name in operand)
        self.threads = np.arange(kernel.threads)
        self.instruction = kernel.instructions[0]  # the one that is executing

    def start(self, memory: Memory, program: tuple[int, int, int]) -> None:
        self.memory = memory
        self.program = program
        for axis, index in zip("xyz", program, strict=True):
            self.registers[f"%ctaid.{axis}"].fill(index)
        self.pcs = np.zeros_like(self.threads)
        self.parked = np.zeros(len(self.threads), bool)  # at the wait just before their pc
        self.clocks = Clocks(warps=len(self.threads) // WARP)
        self.accesses: list[Access] = []
        self.barriers: dict[int, Barrier] = {}  # by number
        self.mbarriers: dict[int, MBarrier] = {}  # by address
        self.wgmmas: list[PendingWgmma] = []
        self.unfenced = np.ones(len(self.threads), bool)  # no wgmma.fence since their last group

    def access(
        self,
        kind: int,
        pointers: Array,
        width: int,
        threads: Array,
        shared: bool,
        stream: int = THREAD,
    ) -> tuple[Array, Array]:
        """Check and log an access. Return the memory as rows, and the row of each pointer."""
        addresses = self.memory.locate(pointers, width, shared)
        self.clocks.now += 1
        access = Access(
            instruction=self.instruction,
            program=self.program,
            time=self.clocks.now,
            known=self.clocks.known,
            kind=kind,
            stream=stream,
            shared=shared,
            width=width,
            addresses=addresses,
            threads=threads,
        )
        self.accesses.append(access)
        return self.memory.rows(addresses, width, shared)

    def narrow_last_access(self, width: int) -> None:
        self.accesses[-1] = self.accesses[-1]._replace(width=width)

    def load(
        self,
        pointers: Array,
        width: int,
        threads: Array,
        shared: bool,
        stream: int = THREAD,
    ) -> Array:
        """Return the bytes at each pointer, as (pointers, width)."""
        memory, rows = self.access(READ, pointers, width, threads, shared, stream)
        return memory.take(rows, axis=0)

    def store(
        self,
        pointers: Array,
        data: Array,
        threads: Array,
        shared: bool,
        stream: int = THREAD,
    ) -> None:
        """Store a row of `data` at each pointer. Threads may share one if they agree."""
        data = data.view(np.uint8)
        memory, rows = self.access(WRITE, pointers, data.shape[1], threads, shared, stream)
        memory[rows] = data
        if (memory.take(rows, axis=0) != data).any():
            raise KernelFault("race: two threads store different values at one address")
