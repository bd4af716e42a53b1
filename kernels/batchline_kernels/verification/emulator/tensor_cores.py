"""Matrix multiplies: Ampere's mma, and Hopper's asynchronous wgmma."""

from functools import lru_cache

import numpy as np

from batchline_kernels.verification.emulator.block import Action, PendingWgmma, Rule, ThreadBlock
from batchline_kernels.verification.emulator.clocks import SYNCED, WARPGROUP, WGMMA, warps_of
from batchline_kernels.verification.emulator.ptx import Instruction, KernelFault, Unsupported
from batchline_kernels.verification.emulator.registers import WARP, Array, Lanes, decode, encode

CHUNK_BYTES = 16  # shared memory is laid out and swizzled in these
DEPTH_BYTES = 32  # of each row of a wgmma's operands
WARPGROUP_THREADS = WARPGROUP * WARP


def swizzled(addresses: Array, row_bytes: int) -> Array:
    """Xor bits 7 and up of each address into its chunk number. 16-byte rows are unswizzled."""
    chunk: Array = addresses >> 7 & (row_bytes // CHUNK_BYTES - 1)
    return np.asarray(addresses ^ chunk * CHUNK_BYTES)


def _to_matrices(values: Array, rows: int, run: int) -> Array:
    """Turn each thread's fragment into its warp's matrix: (warps, rows, columns).

    Lane 4g + t holds `run` neighbours of row g, the t-th such run of every four. Its next `run`
    are of row g + 8, if there are 16 rows, and then it moves right.
    """
    warps = len(values) // WARP
    fragments = values.reshape(warps, 8, 4, -1, rows // 8, run)  # (warp, g, t, right, down, run)
    return fragments.transpose(0, 4, 1, 3, 2, 5).reshape(warps, rows, -1)


def _register_operand(registers: Array, kind: str, rows: int) -> Array:
    values = decode(registers, kind)
    return _to_matrices(values, rows, run=values.shape[1] // registers.shape[1])


def _multiply(a: Array, b: Array, acc: Array, kind: str) -> Array:
    """Add a @ b.T to the accumulator's registers. `a` is (warps, 16, K), and `b` (warps, N, K)."""
    wide = np.int32 if kind == "s32" else np.float32
    product = np.matmul(a, b.swapaxes(-1, -2), dtype=wide)
    fragments = product.reshape(len(a), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return encode(decode(acc, kind) + fragments.reshape(len(acc), -1), kind)


def _mma(block: ThreadBlock, op: Instruction, result: str, a_kind: str, b_kind: str) -> Action:
    write = block.registers.vector_writer(op.operands[0], "b32")
    a, b, c = (block.registers.vector_reader(names, 32) for names in op.operands[1:])

    def multiply(lanes: Lanes) -> None:
        left = _register_operand(a(lanes), a_kind, rows=16)
        right = _register_operand(b(lanes), b_kind, rows=8)
        write(lanes, _multiply(left, right, c(lanes), result))

    return multiply


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, transposed: bool) -> Array:
    """Return where a descriptor's chunks are: (rows, 2), or transposed (16, rows / 8)."""
    start, leading, stride = (CHUNK_BYTES * (descriptor >> bit & 0x3FFF) for bit in (0, 16, 32))
    row_bytes = (CHUNK_BYTES, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("the emulator lacks a matrix descriptor's base offset")
    if transposed and row_bytes == CHUNK_BYTES:
        leading, stride = stride, leading
    lines, line_bytes = (16, 2 * rows) if transposed else (rows, DEPTH_BYTES)
    line = np.arange(lines)[:, None]
    byte = np.arange(0, line_bytes, CHUNK_BYTES)
    down = line % 8 * row_bytes + line // 8 * stride
    across = byte % row_bytes + byte // row_bytes * leading
    return swizzled(start + down + across, row_bytes)


def _shared_operand(
    block: ThreadBlock, descriptors: Array, thread: int, kind: str, rows: int, transposed: bool
) -> Array:
    """Read an operand from shared memory, as (rows, K), for the warpgroup that `thread` begins."""
    if (descriptors != descriptors[0]).any():
        raise KernelFault("the threads of a warpgroup give a wgmma different descriptors")
    chunks = _chunk_addresses(int(descriptors[0]), rows, transposed)
    data = block.load(chunks.ravel(), CHUNK_BYTES, np.full(chunks.size, thread), True, WGMMA)
    matrix = decode(data.reshape(len(chunks), -1), kind)
    return matrix.T if transposed else matrix


def _wgmma(
    block: ThreadBlock, op: Instruction, columns: str, result: str, a_kind: str, b_kind: str
) -> Action:
    results, a_names, (b_name,), (accumulates,), *rest = op.operands
    a_in_registers = len(a_names) > 1
    flags = [int(flag) for (flag,) in rest]
    signs, transposes = flags[:2], [0, 0, *flags[2:]][-2:]  # A in registers has no flag
    read = block.registers.vector_reader(results, 32)
    write = block.registers.vector_writer(results, "b32")
    a = block.registers.vector_reader(a_names, 32 if a_in_registers else 64)
    b = block.registers.reader(b_name, "u64")
    keeps = block.registers.reader(accumulates, "pred")

    def multiply(lanes: Lanes) -> None:
        if block.unfenced[lanes].any():
            raise KernelFault("race: a group of wgmma begins with no wgmma.fence")
        for first in block.threads[lanes][::WARPGROUP_THREADS].tolist():
            group = slice(first, first + WARPGROUP_THREADS)
            if a_in_registers:
                left = _register_operand(a(group), a_kind, rows=16)
            else:
                left = _shared_operand(
                    block, a(group)[:, 0], first, a_kind, 64, bool(transposes[0])
                )
            right = _shared_operand(
                block, b(group), first, b_kind, int(columns), bool(transposes[1])
            )
            left = left.reshape(WARPGROUP, 16, -1) * int(np.prod(signs))
            write(group, _multiply(left, right, read(group) * keeps(group)[:, None], result))
        warps = set(warps_of(block.threads[lanes]))
        inputs = set(a_names) if a_in_registers else set()
        block.wgmmas.append(PendingWgmma(op, block.clocks.now, warps, set(results), inputs))

    return multiply


def _wgmma_group(block: ThreadBlock, op: Instruction, verb: str) -> Action:
    def execute(lanes: Lanes) -> None:
        warps = warps_of(block.threads[lanes])
        clocks = block.clocks
        if verb != "wait_group":
            block.unfenced[lanes] = verb == "commit_group"
        if verb == "commit_group":
            clocks.commit(warps, WGMMA)
        if verb == "wait_group":
            clocks.wait(warps, WGMMA, pending=int(op.operands[0][0], 0))
            for warp in warps:
                done = clocks.known[warp, SYNCED, WGMMA * clocks.warps + warp - warp % WARPGROUP]
                for pending in block.wgmmas:
                    if pending.time <= done:
                        pending.warps.discard(warp)
            block.wgmmas = [pending for pending in block.wgmmas if pending.warps]

    return execute


def check_registers_are_free(block: ThreadBlock, op: Instruction, lanes: Lanes) -> None:
    """Fail if an instruction touches a wgmma's result, or overwrites its input, before the wait."""
    if op.opcode.startswith("wgmma") or not op.operands:
        return
    names = [name for operand in op.operands for name in operand]
    for pending in block.wgmmas:
        if pending.results.isdisjoint(names) and pending.inputs.isdisjoint(op.operands[0]):
            continue
        if pending.warps.isdisjoint(warps_of(block.threads[lanes])):
            continue
        if op.opcode.startswith("mov") and len(names) == 2 and names[1] in pending.results:
            pending.results.add(names[0])  # ptxas gives the two names one register
        else:
            raise KernelFault(f"used before its wait: a register of {pending.instruction}")


INPUT = r"\.(b?f16|tf32|e4m3|e5m2|[su]8)"
RULES = [
    Rule(
        rf"mma\.sync\.aligned\.m16n8k\d+\.row\.col(?:\.satfinite)?\.(f32|f16|s32){INPUT}{INPUT}\.\1",
        _mma,
        "tensor",
        together=WARP,
    ),
    Rule(
        rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k\d+\.(f32|f16|s32){INPUT}{INPUT}",
        _wgmma,
        "tensor",
        together=WARPGROUP_THREADS,
    ),
    Rule(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned", _wgmma_group, "sync", WARP),
]
