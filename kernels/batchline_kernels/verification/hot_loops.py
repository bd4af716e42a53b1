"""Finds the loops in an NVIDIA kernel's machine code, and counts their instructions by kind."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from triton.compiler import CompiledKernel

from batchline_kernels.verification.machine_code import disassemble

# By the opcode's first letters. The first kind that matches counts, and the rest is `other`.
KINDS = {
    "matrix": ("HGMMA", "HMMA", "UTCHMMA"),
    "spill": ("LDL", "STL"),
    "memory": ("LD", "ST", "UTMA"),
    "convert": ("F2F", "I2F", "F2I", "PRMT"),
    "float": ("FADD", "FFMA", "FM", "FSE", "HADD", "HFMA", "HMUL", "MUFU"),
    "integer": (
        "I",
        "UI",
        "VI",
        "LEA",
        "ULEA",
        "LOP",
        "ULOP",
        "SHF.",
        "USHF",
        "SEL",
        "USEL",
        "SGXT",
    ),
}
LINE = re.compile(
    r"^(?P<label>\.L_x_\d+):"
    r"|^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    opcode: str
    operands: str


class Loop(NamedTuple):
    """What one warp issues in one pass."""

    instructions: int
    matrix: int
    spill: int
    memory: int
    convert: int
    float: int
    integer: int
    other: int  # barriers, branches, moves and shuffles


class HotLoop(NamedTuple):
    counts: Loop
    opcode: str  # of its matrix instructions
    masked: bool  # it selects -inf for some scores
    pipelined: bool  # it waits only for copies that an earlier pass issued


def hot_loops(kernel: CompiledKernel) -> list[HotLoop]:
    """The innermost loops that hold matrix instructions, in the order of the code."""
    return [_describe(body) for body in _matrix_loops(disassemble(kernel))]


def _matrix_loops(code: str) -> list[Sequence[Instruction]]:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    loops = []
    last_end = 0
    for line in LINE.finditer(code):
        if line["label"]:
            labels[line["label"]] = len(instructions)
            continue
        instructions.append(Instruction(line["opcode"], line["operands"]))
        target = re.search(r"\.L_x_\d+", line["operands"])
        if line["opcode"].startswith("BRA") and target and target[0] in labels:  # so it goes back
            body = instructions[labels[target[0]] :]
            is_innermost = labels[target[0]] >= last_end
            if is_innermost and any(_kind(each) == "matrix" for each in body):
                loops.append(body)
                last_end = len(instructions)
    return list(loops)


def _kind(instruction: Instruction) -> str:
    matching = (kind for kind, starts in KINDS.items() if instruction.opcode.startswith(starts))
    return next(matching, "other")


def _describe(body: Sequence[Instruction]) -> HotLoop:
    kinds = Counter(_kind(instruction) for instruction in body)
    first_matrix = next(each for each in body if _kind(each) == "matrix")
    # A wait for asynchronous copies names how many groups of them may stay in flight.
    waits = [
        each.operands for each in body if each.opcode == "DEPBAR.LE" and "SB0" in each.operands
    ]
    return HotLoop(
        counts=Loop(len(body), *(kinds[kind] for kind in Loop._fields[1:])),
        opcode=first_matrix.opcode.partition(".")[0],
        masked=any(each.opcode == "FSEL" and "-INF" in each.operands for each in body),
        pipelined=bool(waits) and not any(wait.strip().endswith("0x0") for wait in waits),
    )
