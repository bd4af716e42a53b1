"""The KV pool, for the runtime and the simulator alike: its size, and how layers share it."""

from bisect import bisect_right
from typing import NamedTuple

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.spec.layers import ExpertMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec

GIB = 2**30
CPU_POOL_BYTES = GIB
STAGING_PADDING = 1024  # floats a token: the CPU's matmul copies its input into padded rows
MAX_LAYER_GROUPS = 8  # each costs a step its own tables and launch plans


class Memory(NamedTuple):
    """One device's memory in bytes, before the weights are loaded."""

    name: str
    free: int
    total: int
    is_gpu: bool


class ElementBytes(NamedTuple):
    layer_weights: float  # a mean, where experts are packed and the rest is not
    activations: int  # and the embedding and the head, which are never quantised
    cache: int
    logit: int  # at the sampler's peak, with every copy
    on_cpu: bool = False  # there intermediates are float32, and a matmul stages its input


class StepSize(NamedTuple):
    tokens: int
    sampling_rows: int


def weight_bytes(spec: ModelSpec, sizes: ElementBytes) -> int:
    layers = round(spec.layer_parameters * sizes.layer_weights)
    return layers + spec.embedding_parameters * sizes.activations


def largest_step(config: EngineConfig, context: int, num_blocks: int) -> StepSize:
    """Return the largest possible step. Each token needs a slot, and each request a block."""
    requests = min(config.slots, num_blocks)
    tokens = min(requests * context, num_blocks * config.block_size)
    tokens = min(tokens, config.chunk_size or tokens)
    rows = (
        min(tokens, requests * (1 + config.max_lookahead.tokens))
        if config.max_lookahead
        else requests
    )
    return StepSize(tokens=tokens, sampling_rows=rows)


def activation_bytes(spec: ModelSpec, sizes: ElementBytes, step: StepSize) -> int:
    """Return a bound on a step's peak, from the widest layer's intermediates and the sampler's."""
    width = max(_widest_intermediate(layer, spec.hidden) for layer in set(spec.layers))
    elements = 4 * spec.hidden + 3 * width  # of a token
    logits = step.sampling_rows * spec.vocab * spec.ranks  # every rank gathers them all
    if sizes.on_cpu:  # its allocator hands the layers' memory on to the sampler
        return max(4 * step.tokens * (elements + width + STAGING_PADDING), logits * sizes.logit)
    return step.tokens * elements * sizes.activations + logits * sizes.logit


def size_pool(
    spec: ModelSpec,
    config: EngineConfig,
    sizes: ElementBytes,
    memory: Memory,
    draft: ModelSpec | None = None,
) -> int:
    """Return the most blocks that fit beside the weights and the largest step that they allow."""
    context = spec.usable_context(config.max_model_len)
    models = [spec, draft] if draft else [spec]  # a draft model has a cache of as many blocks
    weights = sum(weight_bytes(model, sizes) for model in models)
    block_bytes = config.block_size * sum(model.kv_bytes_per_token(sizes.cache) for model in models)

    def activations(blocks: int) -> int:
        return activation_bytes(spec, sizes, largest_step(config, context, blocks))

    def needed(blocks: int) -> int:
        return weights + activations(blocks) + blocks * block_bytes

    available = memory.free
    if config.num_blocks is None and memory.is_gpu:
        taken = memory.total - memory.free
        available = int(memory.total * config.gpu_memory_fraction) - taken
    max_bytes = available if memory.is_gpu else CPU_POOL_BYTES
    candidates = range(1, max_bytes // block_bytes + 1)
    blocks = config.num_blocks or max(1, bisect_right(candidates, available, key=needed))

    if needed(blocks) > available:
        step = largest_step(config, context, blocks)
        raise SettingError(
            f"the model does not fit {memory.name}: weights {weights / GIB:.2f} GiB, activations "
            f"{activations(blocks) / GIB:.2f} GiB, and {blocks * block_bytes / GIB:.2f} GiB for "
            f"num_blocks={blocks} of block_size={config.block_size}, with {available / GIB:.2f} "
            f"GiB available. The activations are for a step of {step.tokens} tokens and "
            f"{step.sampling_rows} requests, which chunk_size and max_num_seqs limit"
        )
    return blocks


def _widest_intermediate(layer: LayerSpec, hidden: int) -> int:
    qkv, _ = layer.attention.matrices(hidden)
    copies = layer.mlp.active if isinstance(layer.mlp, ExpertMlpSpec) else 0  # of each token
    return max(qkv.outputs, copies * hidden, layer.mlp.width_per_token)


class LayerPlace(NamedTuple):
    group: int
    tensor: int


class CacheLayout(NamedTuple):
    """How layers share the pool, so that a windowed one can give back blocks and another not.

    The layers are dealt into groups of one size. A request has a block table for each group, and
    all tables draw on one pool: the nth layer of every group keeps its keys in the same tensor.
    """

    windows: tuple[int | None, ...]  # of each group: the keys that it keeps, or None for all
    places: tuple[LayerPlace, ...]  # of each layer

    @property
    def layers_that_free(self) -> int:
        return sum(self.windows[place.group] is not None for place in self.places)


def cache_layout(spec: ModelSpec, free_behind_window: bool) -> CacheLayout:
    """Return the layout with the fewest groups that lets the most layers free their blocks."""
    windows = [layer.attention.window if free_behind_window else None for layer in spec.layers]
    can_share = len({layer.attention.cache for layer in spec.layers}) == 1
    counts = range(1, MAX_LAYER_GROUPS + 1) if can_share else [1]
    layouts = [_deal(windows, count) for count in counts if len(windows) % count == 0]
    return max(layouts, key=lambda layout: layout.layers_that_free)


def _deal(windows: list[int | None], groups: int) -> CacheLayout:
    """Deal the layers into groups, widest window first, so a group keeps what its first needs."""
    size = len(windows) // groups
    order = sorted(range(len(windows)), key=lambda layer: -(windows[layer] or float("inf")))
    place_of = {layer: LayerPlace(*divmod(rank, size)) for rank, layer in enumerate(order)}
    return CacheLayout(
        windows=tuple(windows[layer] for layer in order[::size]),
        places=tuple(place_of[layer] for layer in range(len(windows))),
    )
