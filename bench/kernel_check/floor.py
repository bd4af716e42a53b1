"""The least time in which an H100 could run a call, from its census and the data sheet.

The census counts PTX, which ptxas shrinks. But ptxas must still execute each matrix instruction,
exponential and barrier. So each unit's work is that of the cheapest path through the machine code
that executes as many of those, which a linear program finds.
"""

import re
import subprocess
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import triton
from scipy.optimize import linprog

from batchline_kernels.verification.emulator.census import (
    BARRIERS,
    EXPONENTIALS,
    FLOPS,
    MATRIX,
    WARPS,
    Census,
    LaunchCensus,
)
from batchline_kernels.verification.emulator.registers import Array
from batchline_kernels.verification.machine_code import LINE

# The H100 SXM. The data sheet's 989 TFLOP/s is at 1.83 GHz, and the card may boost beyond that.
SMS = 132
CLOCK_HZ = 1.98e9
MEMORY_BYTES_PER_S = 3.35e12
L2_BYTES = 50 * 2**20
# What one SM does in a cycle.
FLOPS_PER_CYCLE = 4096  # of 16-bit inputs
EXPONENTIALS_PER_CYCLE = 16
ISSUES_PER_CYCLE = 4  # instructions of a warp

UNITS = ("tensor cores", "exponentials", "instruction issue", "shared memory")
LANDMARKS = (MATRIX, EXPONENTIALS, BARRIERS, FLOPS)  # the columns of a census that ptxas preserves
UNEVEN = 1.25  # from here, the busiest SM is named as the bound in place of its busiest unit


class Floor(NamedTuple):
    """The seconds that each limit allows."""

    memory: float  # for what L2 cannot hold
    units: tuple[float, ...]  # of UNITS, if the work were spread evenly over the SMs
    busiest_sm: float

    @property
    def seconds(self) -> float:
        return max(self.memory, self.busiest_sm)

    @property
    def bound(self) -> str:
        if self.memory >= self.busiest_sm:
            return "memory"
        even, unit = max(zip(self.units, UNITS, strict=True))
        return "the busiest SM" if self.busiest_sm > UNEVEN * even else unit


class Demand(NamedTuple):
    """What a call asks of a GPU."""

    cycles: Sequence[Array]  # for each launch, (programs, UNITS)
    overlapping: bool  # a launch may start before the last has ended
    read_bytes: int  # distinct ones
    written_bytes: int

    @classmethod
    def of(cls, census: Census) -> "Demand":
        return cls(
            [least_cycles(launch) for launch in census.launches if len(launch.programs)],
            any(launch.may_overlap for launch in census.launches),
            *census.footprint.distinct_bytes(),
        )

    def floor(self) -> Floor:
        even = np.array([cycles.sum(axis=0) / SMS for cycles in self.cycles])
        busiest = np.maximum(even, [_fullest_sm(cycles) for cycles in self.cycles]).max(axis=1)
        over_launches = np.max if self.overlapping else np.sum
        return Floor(
            memory=memory_seconds(self.read_bytes, self.written_bytes),
            units=tuple(over_launches(even, axis=0) / CLOCK_HZ),
            busiest_sm=float(over_launches(busiest)) / CLOCK_HZ,
        )


def memory_seconds(read_bytes: int, written_bytes: int) -> float:
    """L2 may hold inputs when a call starts, and outputs when it ends, and serves every repeat."""
    return (max(0, read_bytes - L2_BYTES) + max(0, written_bytes - L2_BYTES)) / MEMORY_BYTES_PER_S


def roofline_seconds(useful_flops: int, minimum_bytes: int) -> float:
    """Return the usual estimate from shapes alone. It is no floor, as it forgets L2."""
    return max(
        useful_flops / (SMS * FLOPS_PER_CYCLE * CLOCK_HZ), minimum_bytes / MEMORY_BYTES_PER_S
    )


def _fullest_sm(cycles: Array) -> Array:
    """Return cycles that some SM spends in each unit, however the programs are dealt out.

    Of the largest k * SMS + 1 programs, one SM gets at least k + 1.
    """
    largest_first = -np.sort(-cycles, axis=0)
    before = np.cumsum(np.pad(largest_first, ((1, 0), (0, 0))), axis=0)
    k = np.arange((len(cycles) - 1) // SMS + 1)
    fullest: Array = (before[k * SMS + 1] - before[k * SMS - k]).max(axis=0)
    return fullest


class ControlFlow(NamedTuple):
    """The basic blocks of a kernel's machine code. The first is its entry."""

    cycles: Array  # (blocks, UNITS), for one warp
    landmarks: Array  # (blocks, LANDMARKS)
    edges: list[tuple[int, int | None]]  # None is the exit


def least_cycles(launch: LaunchCensus) -> Array:
    """Return at least how many cycles of an SM's UNITS each program takes."""
    flow = _read_cubin(launch.cubin)
    columns = np.array(LANDMARKS)
    # With fewer of a kind in its code, ptxas has removed some, and their count proves nothing.
    kept = (flow.landmarks.sum(axis=0) >= launch.in_code[columns]) & (launch.in_code[columns] > 0)
    counts = launch.programs[:, [WARPS, *columns[kept]]]
    flow = flow._replace(landmarks=flow.landmarks[:, kept])
    per_warp = counts.sum(axis=0)[1:] / counts[:, 0].sum()
    prices = np.array([least_prices(flow, unit, per_warp) for unit in range(len(UNITS))])
    cycles: Array = np.maximum(counts @ prices.T, 0)
    return cycles


def least_prices(flow: ControlFlow, unit: int, landmarks: Array) -> Array:
    """Price a warp and each landmark, so that no path from entry to exit costs less than its price.

    Among such prices, these are the highest for a warp with so many landmarks. The variables are
    the landmarks' prices, and for each block the least that a path from it costs beyond them.
    """
    blocks, kinds = flow.landmarks.shape
    rows = np.zeros((len(flow.edges), kinds + blocks))
    for row, (block, successor) in zip(rows, flow.edges, strict=True):
        row[:kinds] = flow.landmarks[block]
        row[kinds + block] += 1
        if successor is not None:
            row[kinds + successor] -= 1
    solved = linprog(
        c=-np.concatenate([landmarks, [1], np.zeros(blocks - 1)]),
        A_ub=rows,
        b_ub=flow.cycles[[block for block, _ in flow.edges], unit],
        bounds=[(0, None)] * kinds + [(None, None)] * blocks,
    )
    if not solved.success:
        raise RuntimeError("no path through the machine code executes what its PTX does")
    return np.array([solved.x[kinds], *solved.x[:kinds]])


@cache
def _read_cubin(path: str) -> ControlFlow:
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", path]
    return control_flow(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL))


def control_flow(code: str) -> ControlFlow:
    """Split SASS into basic blocks. A call costs one instruction, whatever its subroutine does."""
    blocks: list[list[re.Match[str]]] = [[]]
    labels: dict[str, int] = {}
    for line in LINE.finditer(code):
        if line["label"]:
            labels[line["label"]] = len(blocks)
        else:
            blocks[-1].append(line)
        if line["label"] or line["opcode"].startswith(("BRA", "BRX", "EXIT", "RET")):
            blocks.append([])

    edges: list[tuple[int, int | None]] = []
    for index, block in enumerate(blocks):
        successors: list[int | None] = [index + 1 if index + 1 < len(blocks) else None]
        if block:
            predicate, opcode, operands = block[-1].group("predicate", "opcode", "operands")
            targets: list[int | None] = [
                labels[each] for each in re.findall(r"\.L_x_\d+", operands)
            ]
            if opcode.startswith(("EXIT", "RET")):
                successors = [None, *successors] if predicate else [None]
            elif opcode == "BRA" and not predicate and "," not in operands:
                successors = targets
            elif opcode.startswith(("BRA", "BRX")):
                successors += targets if opcode.startswith("BRA") else labels.values()
        edges += [(index, successor) for successor in successors]
    landmarks = [sum(map(_landmarks, block), np.zeros(len(LANDMARKS))) for block in blocks]
    cycles = [sum(map(_cycles, block), np.zeros(len(UNITS))) for block in blocks]
    return ControlFlow(np.array(cycles), np.array(landmarks), edges)


def _landmarks(line: re.Match[str]) -> Array:
    """Return what one warp's instruction adds to each of LANDMARKS."""
    opcode = line["opcode"]
    shape = re.match(r"[HIQ]G?MMA\.(?:64x(\d+)x|168)(\d+)", opcode)
    flops = 2 * 16 * int(shape[1] or 8) * int(shape[2]) if shape else 0
    return np.array([bool(shape), opcode.startswith("MUFU.EX2"), opcode.startswith("BAR."), flops])


def _cycles(line: re.Match[str]) -> Array:
    """Return the least that one warp's instruction takes of each of an SM's UNITS."""
    opcode = line["opcode"]
    tensor = exponentials = shared = 0.0
    if line["predicate"]:
        pass  # it may do nothing but issue
    elif wgmma := re.match(r"[HIQ]GMMA\.64x(\d+)x", opcode):
        # Every type has 32 bytes of depth, and takes as long as 16 bits do. Four warps share B.
        columns = int(wgmma[1])
        tensor = 2 * 16 * columns * 16 / FLOPS_PER_CYCLE
        a_in_shared = line["operands"].split(",")[1].strip().startswith("gdesc")
        shared = (columns + 64 * a_in_shared) * 32 / 128 / 4
    elif re.match(r"[HIQ]MMA", opcode):
        is_full_depth = re.match(r"HMMA\.16816|HMMA\.1688.*TF32|[IQ]MMA\.16832", opcode)
        tensor = 2 * 16 * 8 * (16 if is_full_depth else 4) / FLOPS_PER_CYCLE
    elif opcode.startswith("MUFU"):
        exponentials = 32 / EXPONENTIALS_PER_CYCLE
    elif re.match(r"LDSM|STSM|LDGSTS|LDL|STL", opcode):
        # A cycle moves 128 bytes, through the banks that L1 and so spills use too.
        words = re.search(r"\.(2|4|64|128)(?:\.|$)", opcode)
        shared = {"2": 2, "4": 4, "64": 2, "128": 4}[words[1]] if words else 1
    elif re.match(r"(?:LDS|STS)\b", opcode):
        shared = 1  # lanes may share an address
    return np.array([tensor, exponentials, 1 / ISSUES_PER_CYCLE, shared])
