"""Parses the PTX that Triton generates."""

import re
from itertools import count
from typing import NamedTuple

STATEMENT = re.compile(
    r"\s*(?:\.loc\s(?P<location>.*)|// (?P<assembly>begin|end) inline asm|//.*"
    r"|(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]*);)"
)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
NAME = re.compile(r"[-%$\w.]+")
REGISTERS = re.compile(r"\.reg\s+\.[a-z]+(\d*)(x2)?\s+(.*)", re.DOTALL)


class KernelFault(AssertionError):
    """The kernel does something that is wrong or undefined on a GPU."""


class Unsupported(RuntimeError):
    """The kernel uses something that the emulator lacks. It may be right on a GPU."""


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, as in ld.shared.v4.b32
    # Each operand's names and numbers: [%r1 + 8] is ["%r1", "8"], and {%r1, %r2} is ["%r1", "%r2"].
    operands: list[list[str]]
    guard: str | None  # a predicate register
    negated: bool
    source: str  # the line of Python that it was compiled from

    def __str__(self) -> str:
        return f"{self.opcode} at {self.source}"


class Kernel(NamedTuple):
    name: str
    threads: int
    parameters: list[str]
    register_bits: dict[str, int]
    instructions: list[Instruction]
    labels: dict[str, int]  # an index into `instructions`
    branch_tables: dict[str, list[str]]  # the labels that each brx.idx chooses among


def parse(ptx: str) -> Kernel:
    entry = re.search(r"\.entry\s+([$\w]+)\((.*?)\).*?\.reqntid\s+(\d+).*?\{", ptx, re.DOTALL)
    if entry is None:
        raise Unsupported("the emulator needs an .entry with a .reqntid, as Triton writes them")
    parameters = re.findall(r"[$\w]+_param_\d+", entry[2])
    kernel = Kernel(entry[1], int(entry[3]), parameters, {}, [], {}, {})
    library_files = re.findall(
        r'\.file\s+\d+\s+".*/triton/(?:language|experimental)/.*?(\w+\.py)"', ptx
    )

    # Inline assembly reuses its names, so each name gets the number of the block that declares it.
    numbers = count(1)
    scopes = [""]
    scopes_of_instructions = []
    source = "an unknown line"
    label = ""
    in_assembly = False
    for statement in STATEMENT.finditer(ptx, entry.end()):
        text = statement["text"]
        if statement["brace"] == "{":
            scopes = [f"#{next(numbers)}", *scopes]
        elif statement["brace"] == "}":
            scopes = scopes[1:]
            if not scopes:
                break
        elif statement["assembly"]:
            in_assembly = statement["assembly"] == "begin"
        elif statement["location"] and not in_assembly:  # there it counts the assembly's lines
            source = _source_line(statement["location"], library_files) or source
        elif statement["label"]:
            label = statement["label"] + scopes[0]
            kernel.labels[label] = len(kernel.instructions)
        elif not text or text.startswith((".pragma", ".local")):
            continue
        elif text.startswith(".branchtargets"):
            kernel.branch_tables[label] = NAME.findall(text)[1:]
        elif declaration := REGISTERS.match(text):
            kernel.register_bits.update(_declared(declaration, scopes[0]))
        elif not text.startswith(".param"):  # those belong to a call, which is refused
            kernel.instructions.append(_instruction(text, source))
            scopes_of_instructions.append(scopes)

    for index, scopes in enumerate(scopes_of_instructions):
        if len(scopes) > 1:
            kernel.instructions[index] = _scoped(kernel.instructions[index], scopes, kernel)
    return kernel


def _instruction(text: str, source: str) -> Instruction:
    words = re.sub(r"//.*", "", text).split()
    guard = words.pop(0) if words[0].startswith("@") else None
    operands = OPERAND.findall(" ".join(words[1:]))
    return Instruction(
        opcode=words[0],
        operands=[NAME.findall(operand) for operand in operands],
        guard=guard and guard.lstrip("@!"),
        negated=guard is not None and "!" in guard,
        source=source,
    )


def _declared(declaration: re.Match[str], scope: str) -> dict[str, int]:
    """Return the bits of each register in a declaration. %r<3> declares %r0, %r1 and %r2."""
    width, is_pair, names = declaration.groups()
    bits = int(width or 8) * (2 if is_pair else 1)  # a predicate has no width, and takes a byte
    declared = {}
    for name, many in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
        for suffix in range(int(many)) if many else [""]:
            declared[f"{name}{suffix}{scope}"] = bits
    return declared


def _scoped(instruction: Instruction, scopes: list[str], kernel: Kernel) -> Instruction:
    def resolved(name: str) -> str:
        for scope in scopes:
            if name + scope in kernel.register_bits or name + scope in kernel.labels:
                return name + scope
        return name

    return instruction._replace(
        operands=[list(map(resolved, operand)) for operand in instruction.operands],
        guard=instruction.guard and resolved(instruction.guard),
    )


def _source_line(location: str, library_files: list[str]) -> str | None:
    """Return the innermost line outside Triton's library, and the kernel's line that led to it.

    A .loc ends in a comment with the whole chain: `// standard.py:43:17 @[ mine.py:27:35 ]`.
    """
    frames = re.findall(r"(?://|@\[) (.+?):(\d+)", location)
    lines = [f"{file}:{line}" for file, line in frames if file not in library_files and line != "0"]
    if len(lines) > 1:
        return f"{lines[0]} (from {lines[-1]})"
    return lines[0] if lines else None
