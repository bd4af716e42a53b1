"""The paged KV pool's tensors, and how large it may be."""

from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.spec.shape import ModelShape

GIB = 2**30
CPU_POOL_BYTES = GIB
QUANTISED_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class LayerCache(NamedTuple):
    k: Tensor  # (blocks, block size, KV heads, head size)
    v: Tensor
    scales: dict[str, Tensor]  # the kernels' k_scale and v_scale; empty unless quantised


class Memory(NamedTuple):
    free: int
    total: int
    is_gpu: bool


def read_memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier engine in this process left behind
        return Memory(*torch.cuda.mem_get_info(device), is_gpu=True)
    host = psutil.virtual_memory()
    return Memory(host.available, host.total, is_gpu=False)


def size_pool(config: EngineConfig, shape: ModelShape, dtype: torch.dtype, memory: Memory) -> int:
    """The number of blocks, given the memory before the weights are loaded."""
    context = shape.usable_context(config.max_model_len)
    weights = (shape.layer_parameters + shape.embedding_parameters) * dtype.itemsize
    activations = shape.activation_bytes(config.chunk_size or context, config.slots, dtype.itemsize)
    block_bytes = config.block_size * shape.kv_bytes_per_token(
        QUANTISED_DTYPES.get(config.kv_dtype, dtype).itemsize
    )
    room = memory.free - weights - activations
    blocks = config.num_blocks
    if blocks is None:
        kept_free = (1 - config.gpu_memory_fraction) * memory.total
        room = int(room - kept_free) if memory.is_gpu else room
        blocks = max(1, (room if memory.is_gpu else min(room, CPU_POOL_BYTES)) // block_bytes)
        if not config.prefix_caching:  # more could never be used
            blocks = min(blocks, config.slots * -(-context // config.block_size))
    if blocks * block_bytes > room:
        raise SettingError(
            f"the model and num_blocks={blocks} of block_size={config.block_size} do not fit: weights "
            f"{weights / GIB:.2f} GiB, activations {activations / GIB:.2f} GiB and KV pool "
            f"{blocks * block_bytes / GIB:.2f} GiB, with {(room + weights + activations) / GIB:.2f} GiB available"
        )
    return blocks


def allocate_cache(
    config: EngineConfig,
    shape: ModelShape,
    num_blocks: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[LayerCache]:
    """Left uninitialised: no kernel reads a slot before it is written."""
    size, dtype = (
        (num_blocks, config.block_size, shape.kv_heads),
        QUANTISED_DTYPES.get(config.kv_dtype, dtype),
    )
    names = ("k_scale", "v_scale") if config.kv_dtype in QUANTISED_DTYPES else ()

    def layer() -> LayerCache:
        k, v = (torch.empty((*size, shape.head_dim), dtype=dtype, device=device) for _ in "kv")
        return LayerCache(
            k, v, {name: torch.empty(size, dtype=torch.float32, device=device) for name in names}
        )

    return [layer() for _ in range(shape.layers)]
