"""How many KV blocks fit beside a model. The runtime and the simulator both ask here."""

from typing import NamedTuple

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.spec.model import ModelSpec

GIB = 2**30
CPU_POOL_BYTES = GIB


class Memory(NamedTuple):
    """One device's, before the weights are loaded."""

    name: str
    free: int
    total: int
    is_gpu: bool


class ElementBytes(NamedTuple):
    layer_weights: int
    activations: int  # and the embedding and the head, which are never quantised
    cache: int


def weight_bytes(spec: ModelSpec, sizes: ElementBytes) -> int:
    layers = spec.layer_parameters * sizes.layer_weights
    return layers + spec.embedding_parameters * sizes.activations


def activation_bytes(spec: ModelSpec, sizes: ElementBytes, tokens: int, sampling_rows: int) -> int:
    """An estimate of a step's peak: the widest MLP's intermediates, and float32 logits."""
    width = max(layer.mlp.width_per_token for layer in spec.layers)
    intermediates = tokens * (4 * spec.hidden + 3 * width) * sizes.activations
    return intermediates + sampling_rows * spec.vocab * 8


def size_pool(
    spec: ModelSpec,
    config: EngineConfig,
    sizes: ElementBytes,
    memory: Memory,
    unchunked_tokens: int,
) -> int:
    """In blocks. With chunking off, memory is set aside for a step of `unchunked_tokens`."""
    weights = weight_bytes(spec, sizes)
    step_tokens = config.chunk_size or unchunked_tokens
    activations = activation_bytes(spec, sizes, step_tokens, config.slots)
    block_bytes = config.block_size * spec.kv_bytes_per_token(sizes.cache)

    available = memory.free
    if config.num_blocks is None and memory.is_gpu:
        taken = memory.total - memory.free
        available = int(memory.total * config.gpu_memory_fraction) - taken
    room = available - weights - activations
    default_bytes = room if memory.is_gpu else min(room, CPU_POOL_BYTES)
    blocks = config.num_blocks or max(1, default_bytes // block_bytes)

    if blocks * block_bytes > room:
        raise SettingError(
            f"the model does not fit {memory.name}: weights {weights / GIB:.2f} GiB, activations "
            f"{activations / GIB:.2f} GiB, and {blocks * block_bytes / GIB:.2f} GiB for "
            f"num_blocks={blocks} of block_size={config.block_size}, with {available / GIB:.2f} "
            "GiB available"
        )
    return blocks
