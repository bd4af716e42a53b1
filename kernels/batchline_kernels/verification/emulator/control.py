"""Branches, barriers, mbarriers, fences, and the waits for asynchronous work."""

import numpy as np

from batchline_kernels.verification.emulator.block import (
    EXITED,
    Action,
    Barrier,
    MBarrier,
    Rule,
    ThreadBlock,
)
from batchline_kernels.verification.emulator.clocks import (
    CP_ASYNC,
    FENCED,
    MAX_MBARRIERS,
    SYNCED,
    TMA_STORE,
    agent,
    warps_of,
)
from batchline_kernels.verification.emulator.ptx import Instruction, KernelFault, Unsupported
from batchline_kernels.verification.emulator.registers import WARP, Array, Lanes

MBARRIER_BYTES = 8


def _branch(block: ThreadBlock, op: Instruction) -> Action:
    target = block.kernel.labels[op.operands[0][0]] if op.operands else EXITED
    return lambda lanes: block.pcs.__setitem__(lanes, target)


def _branch_by_index(block: ThreadBlock, op: Instruction) -> Action:
    (index,), (table,) = op.operands
    read = block.registers.reader(index, "u32")
    targets = np.array([block.kernel.labels[each] for each in block.kernel.branch_tables[table]])
    return lambda lanes: block.pcs.__setitem__(lanes, targets[read(lanes)])


def _barrier(block: ThreadBlock, op: Instruction, mode: str) -> Action:
    numbers = block.registers.reader(op.operands[0][0], "u32")
    sizes = block.registers.reader(
        op.operands[1][0] if op.operands[1:] else str(len(block.threads)), "u32"
    )

    def arrive(lanes: Lanes) -> None:
        left = block.threads[lanes]
        while len(left):
            number, size = int(numbers(left)[0]), int(sizes(left)[0])
            barrier = block.barriers.setdefault(number, Barrier(block.clocks.blank()))
            threads = left[numbers(left) == number][: size - barrier.arrived]
            barrier.arrived += len(threads)
            block.clocks.release(warps_of(threads), into=barrier.clock)
            if mode == "sync":
                _park(block, barrier, threads)
            if barrier.arrived >= size:
                _resume(block, block.barriers.pop(number))
            left = np.setdiff1d(left, threads, assume_unique=True)

    return arrive


def _park(block: ThreadBlock, barrier: Barrier, threads: Array) -> None:
    block.parked[threads] = True
    barrier.parked.append(threads)


def _resume(block: ThreadBlock, barrier: Barrier) -> None:
    while barrier.parked:
        threads = barrier.parked.pop()
        block.parked[threads] = False
        block.clocks.acquire(warps_of(threads), barrier.clock)


def find_mbarrier(block: ThreadBlock, address: int, threads: Array) -> MBarrier:
    """Return the mbarrier at `address`, and log a read, which must be ordered after its init."""
    if address not in block.mbarriers:
        raise KernelFault("use of an mbarrier that has had no init")
    block.load(np.full(len(threads), address), MBARRIER_BYTES, threads, shared=True)
    return block.mbarriers[address]


def advance(block: ThreadBlock, mbarrier: MBarrier, arrivals: int = 0) -> None:
    """Count arrivals, and complete the phase once it has them all and all its bytes."""
    mbarrier.arrived += arrivals
    if mbarrier.arrived > mbarrier.expected:
        raise KernelFault(f"race: an mbarrier gets more than its {mbarrier.expected} arrivals")
    if mbarrier.arrived == mbarrier.expected and mbarrier.expected_bytes == 0:
        mbarrier.arrived = 0
        mbarrier.phase += 1
        mbarrier.last_clock = mbarrier.clock.copy()
        _resume(block, mbarrier)


def _on_mbarrier(block: ThreadBlock, op: Instruction, name: str) -> Action:
    """Build an mbarrier instruction, whose operands are any result, an address and a number."""
    has_result = name.startswith(("arrive", "try_wait"))
    address, *rest = op.operands[has_result:]
    addresses = block.registers.address_reader(address)
    numbers = block.registers.reader(rest[0][0] if rest else "1", "u32")

    def execute(address: int, threads: Array) -> None:
        number = numbers(threads)
        if name == "init":
            block.store(addresses(threads), np.zeros((len(threads), 1), np.uint64), threads, True)
            block.mbarriers[address] = MBarrier(block.clocks.blank(), expected=int(number[0]))
            if len(block.mbarriers) > MAX_MBARRIERS:
                raise Unsupported(f"the emulator has room for {MAX_MBARRIERS} mbarriers")
            return
        mbarrier = find_mbarrier(block, address, threads)
        warps = warps_of(threads)
        if name == "try_wait.parity":  # it parks, so Triton's loop around it runs once
            block.registers[op.operands[0][0]][threads] = True
            is_current = number % 2 == mbarrier.phase % 2
            if is_current.any():
                _park(block, mbarrier, threads[is_current])
            if mbarrier.last_clock is not None:
                block.clocks.acquire(warps_of(threads[~is_current]), mbarrier.last_clock)
        elif op.opcode.startswith("cp.async"):
            copies = agent(CP_ASYNC, np.array(warps), block.clocks.warps)
            mbarrier.clock[SYNCED, copies] = block.clocks.now
            advance(block, mbarrier, arrivals=len(threads) if "noinc" in op.opcode else 0)
        elif name != "inval":
            expects = name.endswith("expect_tx")
            mbarrier.expected_bytes += int(number.sum()) if expects else 0
            if has_result:
                block.clocks.release(warps, into=mbarrier.clock)
                advance(block, mbarrier, arrivals=len(threads) if expects else int(number.sum()))

    def for_each_address(lanes: Lanes) -> None:
        for address in set(addresses(lanes).tolist()):
            execute(address, block.threads[lanes][addresses(lanes) == address])

    return for_each_address


def _async_group(block: ThreadBlock, op: Instruction, bulk: str | None, verb: str) -> Action:
    stream = TMA_STORE if bulk else CP_ASYNC
    pending = int(op.operands[0][0], 0) if op.operands else 0

    def execute(lanes: Lanes) -> None:
        warps = warps_of(block.threads[lanes])
        if verb != "wait_group":
            block.clocks.commit(warps, stream)
        if verb != "commit_group":
            block.clocks.wait(warps, stream, pending)

    return execute


def _catch_up(block: ThreadBlock, op: Instruction) -> Action:
    plane = FENCED if op.opcode.startswith("fence") else SYNCED
    return lambda lanes: block.clocks.catch_up(warps_of(block.threads[lanes]), plane)


def _no_effect(block: ThreadBlock, op: Instruction) -> Action:
    """Ignore an instruction that tunes the hardware, or orders what is always in order here."""
    return lambda lanes: None


MBARRIER = r"mbarrier\.(init|inval|arrive|expect_tx|arrive\.expect_tx|try_wait\.parity)"
IN_SHARED = r"\.shared(?:::cta)?\.b64"
RULES = [
    Rule(r"bra(?:\.uni)?|ret|exit", _branch, "branch"),
    Rule(r"brx\.idx(?:\.uni)?", _branch_by_index, "branch"),
    Rule(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?", _barrier, "barrier", WARP),
    Rule(MBARRIER + IN_SHARED, _on_mbarrier, "barrier"),
    Rule(rf"cp\.async\.(mbarrier\.arrive)(?:\.noinc)?{IN_SHARED}", _on_mbarrier, "barrier"),
    Rule(r"bar\.warp\.sync", _catch_up, "sync", together=WARP),
    Rule(r"fence\.proxy\.async(?:\.shared::cta)?", _catch_up, "sync"),
    Rule(
        r"cp\.async(\.bulk)?\.(commit_group|wait_group|wait_all)(?:\.read)?", _async_group, "sync"
    ),
    Rule(r"fence\.proxy\.tensormap::generic\.acquire\.gpu", _no_effect, "sync"),
    Rule(r"fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys)", _no_effect, "sync"),
    Rule(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", _no_effect, "sync"),
    Rule(r"griddepcontrol\.(?:wait|launch_dependents)", _no_effect, "sync"),
]
