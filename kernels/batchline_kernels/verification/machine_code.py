"""Reads a compiled kernel's resources, instructions and hot loops from its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

# A loop of Triton's IR: its first line, and the lines after it that are indented further.
IR_LOOP = re.compile(
    r"^( *)(?=\S).*\bscf\.(?:for|while)\b.*\n(?:\1 .*\n|\1\} do \{\n)*", re.MULTILINE
)

# Kinds of instruction, by the opcode's first letters. The first match counts, or else `other`.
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
    r"|^\s+/\*[0-9a-f]+\*/\s+(?P<predicate>@!?\w+\s+)?"
    r"(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.MULTILINE,
)


class Evidence(NamedTuple):
    """The resources and kinds of instruction that a compiled kernel uses."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instruction: str
    async_load_bits: int  # the widest asynchronous copy from global memory; 0 if there is none
    load_bits: int  # the widest ordinary load from global memory
    kv_async: bool  # every 16-bit tile that a loop reads comes by an asynchronous copy
    instructions: int


def read_evidence(kernel: CompiledKernel) -> Evidence:
    return _read_amd(kernel) if "amdgcn" in kernel.asm else _read_nvidia(kernel)


def _disassemble(kernel: CompiledKernel) -> str:
    return _inspect(kernel, triton.knobs.nvidia.nvdisasm.path, "-c")


def _read_nvidia(kernel: CompiledKernel) -> Evidence:
    usage = _inspect(kernel, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    code = _disassemble(kernel)

    # Q is read before the loops. A synchronous load of a 16-bit tile inside one is K or V.
    gpu_ir = kernel.asm["ttgir"]
    loops = "".join(loop[0] for loop in IR_LOOP.finditer(gpu_ir))
    synchronous_tiles = re.findall(r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<b?f16>", loops)
    return Evidence(
        registers=_number(r"REG:(\d+)", usage),
        spill_bytes=_number(r"STACK:(\d+)", usage),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=_first_found(("UTCHMMA", "HGMMA", "HMMA"), code),
        async_load_bits=_widest("LDGSTS", code),
        load_bits=_widest("LDG", code),
        kv_async=not synchronous_tiles and "async_copy_global_to_local" in loops,
        instructions=len(re.findall(r"^\s+/\*[0-9a-f]+\*/", code, re.MULTILINE)),
    )


def _read_amd(kernel: CompiledKernel) -> Evidence:
    code = kernel.asm["amdgcn"]
    loads = re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", code)
    widths = [32 * int(words or 1) for words in loads]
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


def _inspect(kernel: CompiledKernel, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([*command, file.name], text=True, stderr=subprocess.DEVNULL)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _first_found(names: tuple[str, ...], code: str) -> str:
    return next((name for name in names if name in code), "none")


def _widest(instruction: str, code: str) -> int:
    """Return the bits of an instruction's widest use: 128 for LDG.E.128, and 32 with no suffix."""
    widest = 0
    for use in re.findall(rf"\b{instruction}\.\S*", code):
        suffix = re.search(r"\.U?(128|64|16)\b", use)
        widest = max(widest, int(suffix[1]) if suffix else 32)
    return widest


class Instruction(NamedTuple):
    opcode: str
    operands: str


class Loop(NamedTuple):
    """The instructions that one warp issues in one pass of a loop, by kind."""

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
    overlap: float  # the share of its exponentials that issue while a wgmma is in flight
    wgmma_groups: int  # one for each product, unless ptxas serialised their instructions


def hot_loops(kernel: CompiledKernel) -> list[HotLoop]:
    """Return the innermost loops that hold matrix instructions, in the order of the code."""
    return [_describe(body) for body in _innermost_loops(_disassemble(kernel), KINDS["matrix"])]


def spills_in_loops(kernel: CompiledKernel) -> int:
    """Count the spill instructions of the loops that multiply or copy, masked ones included."""
    loops = _innermost_loops(_disassemble(kernel), (*KINDS["matrix"], "LDGSTS"))
    return sum(_kind(instruction) == "spill" for body in loops for instruction in body)


def _innermost_loops(code: str, holding: tuple[str, ...]) -> list[Sequence[Instruction]]:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    loops: list[Sequence[Instruction]] = []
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
            # An mbarrier wait retries after the kernel's end, and its branch back is no loop.
            is_retry = line["predicate"] is None and instructions[-2].opcode.startswith("BRA")
            if is_innermost and not is_retry and any(op.startswith(holding) for op, _ in body):
                loops.append(body)
                last_end = len(instructions)
    return loops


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
        overlap=_overlap(body),
        wgmma_groups=sum(map(_ends_wgmma_group, body)),
    )


def _overlap(body: Sequence[Instruction]) -> float:
    """Follow two passes, since a group of wgmma may stay in flight from one to the next."""
    in_flight = 0
    overlapped = []
    for instruction in (*body, *body):
        if _ends_wgmma_group(instruction):
            in_flight += 1
        elif instruction.opcode == "WARPGROUP.DEPBAR.LE":  # it names how many may stay in flight
            in_flight = min(in_flight, int(instruction.operands.split(",")[1], 16))
        elif instruction.opcode == "MUFU.EX2":
            overlapped.append(in_flight > 0)
    second_pass = overlapped[len(overlapped) // 2 :]
    return sum(second_pass) / max(len(second_pass), 1)


def _ends_wgmma_group(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("HGMMA") and "gsb0" in instruction.operands
