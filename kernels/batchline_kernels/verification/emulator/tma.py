"""Hopper's tensor memory accelerator, which copies a box between a tensor and shared memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchline_kernels.verification.emulator.block import Access, Action, Rule, ThreadBlock
from batchline_kernels.verification.emulator.clocks import (
    FIRST_TMA_LOAD,
    OWN,
    SYNCED,
    TMA_STORE,
    agent,
    warps_of,
)
from batchline_kernels.verification.emulator.control import advance, find_mbarrier
from batchline_kernels.verification.emulator.memory import TAG_SHIFT
from batchline_kernels.verification.emulator.ptx import Instruction, KernelFault, Unsupported
from batchline_kernels.verification.emulator.registers import WARP, Array, Lanes
from batchline_kernels.verification.emulator.tensor_cores import CHUNK_BYTES, swizzled

# A GPU's layout is opaque, so this one is our own. The fields have PTX's names, and axes run
# from the innermost out.
TENSOR_MAP: Any = np.dtype(
    [
        ("global_address", "i8", 1),
        ("global_stride", "i8", 4),  # bytes, from the second axis on
        ("global_dim", "u4", 5),
        ("box_dim", "u4", 5),
        ("element_stride", "u4", 5),
        *((name, "u4", 1) for name in ("rank", "elemtype", "swizzle_mode", "fill_mode")),
        ("interleave_layout", "u4", 3),
    ]
)
ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # by elemtype. Those that round to tf32 follow
SHARED_ALIGNMENT = 128


def _chunks(pointer: int, size: int, thread: int) -> tuple[Array, Array]:
    """Return the pointers to the chunks of a range of memory, and the thread for each."""
    pointers = pointer + np.arange(0, size, CHUNK_BYTES)
    return pointers, np.full(len(pointers), thread)


def box_reader(
    block: ThreadBlock, operand: list[str]
) -> Callable[[int], tuple[Any, Array, Array, int]]:
    """Return a reader of a thread's tensor map, followed by what `_box` says of its box."""
    tensor_maps = block.registers.address_reader(operand[:1])
    corners = block.registers.vector_reader(operand[1:], 32)

    def read(thread: int) -> tuple[Any, Array, Array, int]:
        lane = np.array([thread])
        pointers, threads = _chunks(tensor_maps(lane)[0], TENSOR_MAP.itemsize, thread)
        (tensor_map,) = block.load(pointers, CHUNK_BYTES, threads, False).ravel().view(TENSOR_MAP)
        return tensor_map, *_box(tensor_map, corner=corners(lane)[0].view(np.int32))

    return read


def _copy_box(block: ThreadBlock, op: Instruction, to_shared: str | None) -> Action:
    buffer, tensor = op.operands[:2] if to_shared else op.operands[1::-1]
    buffers = block.registers.address_reader(buffer)
    boxes = box_reader(block, tensor)
    mbarriers = block.registers.address_reader(op.operands[2]) if to_shared else None

    def copy(thread: int) -> None:
        lane = np.array([thread])
        tensor_map, elements, inside, width = boxes(thread)
        if buffers(lane)[0] % SHARED_ALIGNMENT:
            raise KernelFault(f"misaligned access: a box must begin on {SHARED_ALIGNMENT} bytes")
        chunks, threads = _chunks(buffers(lane)[0], len(inside) * width, thread)
        chunks = swizzled(chunks, row_bytes=CHUNK_BYTES << int(tensor_map["swizzle_mode"][0]))
        owners = np.full(len(elements), thread)

        if mbarriers is None:
            data = block.load(chunks, CHUNK_BYTES, threads, shared=True, stream=TMA_STORE)
            block.store(elements, data.reshape(-1, width)[inside], owners, False, TMA_STORE)
            return
        address = int(mbarriers(lane)[0])
        mbarrier = find_mbarrier(block, address, lane)
        stream = FIRST_TMA_LOAD + list(block.mbarriers).index(address)
        data = np.full((len(inside), width), 0xFF * tensor_map["fill_mode"][0], np.uint8)  # or NaN
        data[inside] = block.load(elements, width, owners, shared=False, stream=stream)
        block.store(chunks, data.reshape(-1, CHUNK_BYTES), threads, shared=True, stream=stream)
        mbarrier.clock[SYNCED, agent(stream, 0, block.clocks.warps)] = block.clocks.now
        mbarrier.expected_bytes -= data.size
        advance(block, mbarrier)

    def for_each_thread(lanes: Lanes) -> None:
        for thread in block.threads[lanes].tolist():
            copy(thread)

    return for_each_thread


def _box(tensor_map: Any, corner: Array) -> tuple[Array, Array, int]:
    """Return pointers to a box's elements within the tensor, which those are, and their bytes."""
    elemtype = tensor_map["elemtype"][0]
    if elemtype >= len(ELEMENT_BYTES) or tensor_map["element_stride"].max() > 1:
        raise Unsupported("the emulator lacks tensor maps that round to tf32, or skip elements")
    rank = len(corner)
    width = ELEMENT_BYTES[elemtype]
    strides = np.append(width, tensor_map["global_stride"])[:rank]
    start = tensor_map["global_address"][0]
    if (np.array([start, corner[0] * width, *strides[1:]]) % CHUNK_BYTES).any():
        raise KernelFault(f"misaligned access: a box's rows must begin on {CHUNK_BYTES} bytes")
    within = np.indices(tensor_map["box_dim"][:rank][::-1]).reshape(rank, -1)[::-1]
    index = corner[:, None] + within  # (axes, elements)
    inside = ((index >= 0) & (index < tensor_map["global_dim"][:rank, None])).all(axis=0)
    return start + strides @ index[:, inside], inside, width


def _parameter_address(block: ThreadBlock, op: Instruction) -> Action:
    """Turn the parameter of a host-made tensor map, which holds its tag, into a pointer."""
    pointers, tags = (block.registers[name] for (name,) in op.operands)

    def convert(lanes: Lanes) -> None:
        tag = int(tags[lanes][0])
        pointers[lanes] = tag << TAG_SHIFT | block.memory.extents[tag - 1].start

    return convert


def _replace_field(block: ThreadBlock, op: Instruction, name: str, bits: str) -> Action:
    address, *axis, value = op.operands
    addresses = block.registers.address_reader(address)
    offset = TENSOR_MAP.fields[name][1]
    offset += int(axis[0][0], 0) * int(bits) // 8 if axis else 0
    read = block.registers.vector_reader(value, int(bits))
    return lambda lanes: block.store(
        addresses(lanes) + offset, read(lanes), block.threads[lanes], True
    )


def _publish_tensor_map(block: ThreadBlock, op: Instruction) -> Action:
    """Copy a tensor map that a warp has built in shared memory to global memory."""
    targets, sources = map(block.registers.address_reader, op.operands[:2])

    def publish(lanes: Lanes) -> None:
        threads = block.threads[lanes]
        block.clocks.catch_up(warps_of(threads), SYNCED)
        offsets = threads % WARP * 4
        data = block.load(sources(lanes) + offsets, 4, threads, shared=True)
        block.store(targets(lanes) + offsets, data, threads, shared=False)
        block.clocks.catch_up(warps_of(threads), SYNCED)

    return publish


def check_stores_are_done(block: ThreadBlock, accesses: list[Access]) -> None:
    """Fail if a program ends during a TMA store, since its shared memory goes to another."""
    waited = block.clocks.known[:, OWN].max(axis=0)
    for access in accesses:
        if access.stream == TMA_STORE and access.shared:
            issuer = agent(TMA_STORE, access.threads[0] // WARP, block.clocks.warps)
            if access.time > waited[issuer]:
                raise KernelFault(f"used before its wait: it ends during {access.instruction}")


BOX = r"cp\.async\.bulk\.tensor\.[1-5]d"
TO_SHARED = r"shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes"
TO_GLOBAL = r"global\.shared::cta"
PUBLISH = rf"cp_fenceproxy\.{TO_GLOBAL}\.tensormap::generic\.release\.gpu\.sync\.aligned"
RULES = [
    Rule(r"cvta\.param\.u64", _parameter_address, "alu"),
    Rule(rf"{BOX}\.(?:({TO_SHARED})|{TO_GLOBAL}\.bulk_group)(?:\.L2::\w+)?", _copy_box, "tma"),
    Rule(r"tensormap\.replace\.tile\.(\w+)\.shared::cta\.b1024\.b(32|64)", _replace_field, "tma"),
    Rule(rf"tensormap\.{PUBLISH}", _publish_tensor_map, "tma", together=WARP),
]
