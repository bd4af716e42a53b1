"""The instructions by which threads move data: loads, stores, atomics and cp.async."""

import numpy as np

from batchline_kernels.verification.emulator.arithmetic import INTEGER, Function
from batchline_kernels.verification.emulator.block import (
    ATOMIC_READ,
    ATOMIC_UPDATE,
    READ,
    Action,
    Rule,
    ThreadBlock,
)
from batchline_kernels.verification.emulator.clocks import CP_ASYNC
from batchline_kernels.verification.emulator.ptx import Instruction, Unsupported
from batchline_kernels.verification.emulator.registers import (
    WARP,
    Array,
    Lanes,
    decode,
    encode,
    storage,
)

ROW_BYTES = 16  # in each row of the 8 x 8 matrices of ldmatrix and stmatrix
UPDATES: dict[str, Function] = {
    **{name: INTEGER[name] for name in ("add", "min", "max", "and", "or", "xor")},
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def _load(block: ThreadBlock, op: Instruction, bits: str) -> Action:
    targets, address = op.operands[:2]
    pointers = block.registers.address_reader(address)
    is_signed = op.opcode.endswith(f".s{bits}")
    write = block.registers.vector_writer(targets, f"{'s' if is_signed else 'b'}{bits}")
    width = len(targets) * int(bits) // 8
    shared = ".shared" in op.opcode
    is_poll = any(word in op.opcode for word in (".volatile", ".relaxed", ".acquire"))
    kind = ATOMIC_READ if is_poll and not shared else READ
    # LLVM widens a load of three words to four. The fourth is never used, so it may be unwritten.
    is_widened = shared and len(targets) == 4 and block.mentions[targets[-1]] == 1

    def load(lanes: Lanes) -> None:
        memory, rows = block.access(kind, pointers(lanes), width, block.threads[lanes], shared)
        if is_widened:
            block.narrow_last_access(width // 4 * 3)
        write(lanes, memory.take(rows, axis=0))

    return load


def _store(block: ThreadBlock, op: Instruction, bits: str) -> Action:
    pointers = block.registers.address_reader(op.operands[0])
    read = block.registers.vector_reader(op.operands[1], int(bits))
    shared = ".shared" in op.opcode
    return lambda lanes: block.store(pointers(lanes), read(lanes), block.threads[lanes], shared)


def _atomic(block: ThreadBlock, op: Instruction, name: str, kind: str) -> Action:
    element = kind.removesuffix("x2")
    bits = 8 * storage(element).itemsize * (1 if kind == element else 2)
    returns_old = op.opcode.startswith("atom")
    address, *operands = op.operands[returns_old:]
    pointers = block.registers.address_reader(address)
    readers = [block.registers.vector_reader(names, bits) for names in operands]
    write = block.registers.vector_writer(op.operands[0], f"b{bits}") if returns_old else None
    width = len(operands[0]) * bits // 8
    shared = ".shared" in op.opcode

    def update(lanes: Lanes) -> None:
        memory, rows = block.access(
            ATOMIC_UPDATE, pointers(lanes), width, block.threads[lanes], shared
        )
        values = [decode(read(lanes), element) for read in readers]
        old = np.empty((len(rows), width), np.uint8)
        left = np.arange(len(rows))
        while len(left):  # threads that share an address take turns
            turn = left[np.unique(rows[left], return_index=True)[1]]
            old[turn] = memory[rows[turn]]
            new = UPDATES[name](decode(old[turn], element), *(each[turn] for each in values))
            memory[rows[turn]] = encode(new, element).view(np.uint8)
            left = np.setdiff1d(left, turn)
        if write:
            write(lanes, old)

    return update


def _address_lanes(block: ThreadBlock, lanes: Lanes, matrices: int) -> Array:
    """Return the threads that hold a row's address: eight of each warp for every matrix."""
    return block.threads[lanes].reshape(-1, WARP)[:, : 8 * matrices].ravel()


def _load_matrices(block: ThreadBlock, op: Instruction, transposed: str | None) -> Action:
    targets, address = op.operands
    pointers = block.registers.address_reader(address)
    write = block.registers.vector_writer(targets, "b32")

    def load(lanes: Lanes) -> None:
        threads = _address_lanes(block, lanes, len(targets))
        rows = block.load(pointers(threads), ROW_BYTES, threads, shared=True)
        matrices = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3).copy()
        # Lane i gets the i-th pair of each matrix.
        pairs = matrices.view(np.uint32).reshape(-1, len(targets), WARP)
        write(lanes, pairs.swapaxes(1, 2).reshape(-1, len(targets)))

    return load


def _store_matrices(block: ThreadBlock, op: Instruction, transposed: str | None) -> Action:
    address, sources = op.operands
    pointers = block.registers.address_reader(address)
    read = block.registers.vector_reader(sources, 32)

    def store(lanes: Lanes) -> None:
        pairs = read(lanes).reshape(-1, WARP, len(sources)).swapaxes(1, 2).copy()
        matrices = pairs.view(np.uint16).reshape(-1, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(1, 2).copy()
        threads = _address_lanes(block, lanes, len(sources))
        block.store(pointers(threads), matrices.reshape(-1, 8), threads, shared=True)

    return store


def _copy_async(block: ThreadBlock, op: Instruction) -> Action:
    """Build a cp.async. With a source size of zero it reads nothing and writes zeros."""
    targets, sources = map(block.registers.address_reader, op.operands[:2])
    width = int(op.operands[2][0], 0)
    sizes = block.registers.reader(op.operands[:4][-1][0], "u32")

    def copy(lanes: Lanes) -> None:
        threads = block.threads[lanes]
        if (sizes(lanes) % width).any():
            raise Unsupported("the emulator lacks a cp.async of part of its size")
        data = np.zeros((len(threads), width), np.uint8)
        live = sizes(lanes) > 0
        if live.any():
            data[live] = block.load(sources(lanes)[live], width, threads[live], False, CP_ASYNC)
        block.store(targets(lanes), data, threads, shared=True, stream=CP_ASYNC)

    return copy


def _cache_policy(block: ThreadBlock, op: Instruction) -> Action:
    write = block.registers.writer(op.operands[0][0], "b64")
    return lambda lanes: write(lanes, 0)


# Caching changes no value, and every access here is visible at once.
ORDERING = r"volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys"
HINTS = rf"(?:\.(?:nc|c[agsv]|lu|w[bt]|L[12]::\w+|{ORDERING}))*"
SHARED = r"\.shared(?:::cta)?"
MATRICES = rf"\.sync\.aligned\.m8n8\.x[124](\.trans)?{SHARED}\.b16"
RULES = [
    Rule(rf"ld{HINTS}\.global{HINTS}(?:\.v[24])?\.[busf](\d+)", _load, "global"),
    Rule(rf"st{HINTS}\.global{HINTS}(?:\.v[24])?\.[busf](\d+)", _store, "global"),
    Rule(rf"ld{HINTS}{SHARED}(?:\.v[24])?\.[busf](\d+)", _load, "shared"),
    Rule(rf"st{HINTS}{SHARED}(?:\.v[24])?\.[busf](\d+)", _store, "shared"),
    Rule(rf"ldmatrix{MATRICES}", _load_matrices, "shared", together=WARP),
    Rule(rf"stmatrix{MATRICES}", _store_matrices, "shared", together=WARP),
    Rule(
        rf"(?:atom|red){HINTS}(?:\.global|{SHARED}){HINTS}\.({'|'.join(UPDATES)})(?:\.noftz)?"
        r"(?:\.v[248])?\.([busf](?:16|32|64)|bf16|b?f16x2)",
        _atomic,
        "global",
    ),
    Rule(rf"cp\.async\.c[ag]{SHARED}\.global(?:\.L2::\w+)*", _copy_async, "global"),
    Rule(r"createpolicy\.fractional\.L2::\w+\.b64", _cache_policy, "alu"),
]
