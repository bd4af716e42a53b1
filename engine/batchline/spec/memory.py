"""The KV pool, for the runtime and the simulator alike: its size, and how layers share it."""

import math
from bisect import bisect_right
from typing import NamedTuple

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.spec.layers import MAX_EXPANDED_KEYS, ExpertMlpSpec, LatentAttentionSpec, LayerSpec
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


class RuleBytes(NamedTuple):
    """The memory that a sparse rule takes."""

    per_block: int = 0  # its summaries, in all layers
    working: int = 0  # while it chooses


NO_RULE = RuleBytes()


class StepSize(NamedTuple):
    tokens: int
    sampling_rows: int
    context: int = 0  # the most cached keys that one of its chunks has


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
    cached = min(context, num_blocks * config.block_size)
    return StepSize(tokens=tokens, sampling_rows=rows, context=cached)


def activation_bytes(spec: ModelSpec, sizes: ElementBytes, step: StepSize) -> int:
    """Return a bound on a step's peak, from the widest layer's intermediates and the sampler's."""
    width = max(_widest_intermediate(layer, spec.hidden) for layer in set(spec.layers))
    elements = 4 * spec.hidden + 3 * width  # of a token
    keys = min(step.context, MAX_EXPANDED_KEYS)
    expanded = keys * max(map(_expanded_elements, set(spec.layers)))
    logits = step.sampling_rows * spec.vocab * spec.ranks  # every rank gathers them all
    if sizes.on_cpu:  # its allocator hands the layers' memory on to the sampler
        in_layers = step.tokens * (elements + width + STAGING_PADDING) + expanded
        return max(4 * in_layers, logits * sizes.logit)
    return (step.tokens * elements + expanded) * sizes.activations + logits * sizes.logit


def size_pool(
    spec: ModelSpec,
    config: EngineConfig,
    sizes: ElementBytes,
    memory: Memory,
    draft: ModelSpec | None = None,
    rule: RuleBytes = NO_RULE,
) -> int:
    """Return the most blocks that fit beside the weights and the largest step that they allow."""
    context = spec.usable_context(config.max_model_len)
    models = [spec, draft] if draft else [spec]  # a draft model has a cache of as many blocks
    weights = sum(weight_bytes(model, sizes) for model in models)
    block_bytes = rule.per_block + config.block_size * sum(
        cache_layout(model, config.frees_blocks).bytes_per_token(model, sizes.cache)
        for model in models
    )

    def activations(blocks: int) -> int:
        return rule.working + activation_bytes(spec, sizes, largest_step(config, context, blocks))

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
    attention = layer.attention
    mlp = layer.mlp
    widths = [attention.matrices(hidden)[0].outputs, mlp.width_per_token]
    if isinstance(attention, LatentAttentionSpec):
        widths += [attention.heads * attention.entry_dim, _expanded_elements(layer)]
    if isinstance(mlp, ExpertMlpSpec):
        widths += [mlp.active * hidden, mlp.shared.intermediate if mlp.shared else 0]
    return max(widths)


def _expanded_elements(layer: LayerSpec) -> int:
    """Return what latent attention holds to expand one key: its entry, the product and the key."""
    attention = layer.attention
    if not isinstance(attention, LatentAttentionSpec):
        return 0
    entry = 3 * attention.entry_dim  # as gathered, and in float32 if it is quantised
    return entry + attention.expansion.outputs + attention.heads * attention.head_dim


class LayerPlace(NamedTuple):
    group: int
    tensor: int
    # Layers with small caches divide each block of a tensor. Block b is then their b * parts.
    part: int = 0
    parts: int = 1


class Table(NamedTuple):
    """A block table as the kernels see it: a group's, with each block's number times `parts`."""

    group: int
    parts: int = 1


class CacheLayout(NamedTuple):
    """How layers share the pool, so that a windowed one can give back blocks and another not.

    The layers are dealt into groups. A request has a block table for each group, and all tables
    draw on one pool: the nth layer of every group keeps its keys in the same tensor.
    """

    windows: tuple[int | None, ...]  # of each group: the keys that it keeps, or None for all
    places: tuple[LayerPlace, ...]  # of each layer

    @property
    def layers_that_free(self) -> int:
        return sum(self.windows[place.group] is not None for place in self.places)

    @property
    def tables(self) -> list[Table]:
        return sorted({Table(place.group, place.parts) for place in self.places})

    def bytes_per_token(self, spec: ModelSpec, element_bytes: int) -> int:
        """Return the pool's bytes for a token of every layer, with what the groups leave empty."""
        caches = {
            (place.tensor, place.parts, layer.attention.cache)
            for layer, place in zip(spec.layers, self.places, strict=True)
        }
        elements = {tensor: parts * cache.elements_per_token for tensor, parts, cache in caches}
        scales = sum(parts * cache.scale_bytes(element_bytes) for _, parts, cache in caches)
        return len(self.windows) * (sum(elements.values()) * element_bytes + scales)


def cache_layout(spec: ModelSpec, free_behind_window: bool) -> CacheLayout:
    """Return the layout that takes the least memory. `spec` is one rank's share.

    Groups of unlike sizes pad the pool, which costs a short request, while a long one pays only for
    the groups that keep every block. The two count equally, and a tie goes to the fewest groups.
    """
    windows = [layer.attention.window if free_behind_window else None for layer in spec.layers]
    whole = CacheLayout(
        windows=(None if None in windows else max(filter(None, windows)),),
        places=tuple(LayerPlace(0, layer) for layer in range(len(windows))),
    )
    caches = [layer.attention.cache for layer in spec.layers]
    largest = max(caches, key=lambda cache: cache.elements_per_token)
    if not all(cache.times_in(largest) for cache in caches):
        return whole
    parts = [cache.times_in(largest) for cache in caches]
    layouts = [whole, *(_deal(windows, parts, count) for count in range(2, MAX_LAYER_GROUPS + 1))]

    def cost(layout: CacheLayout) -> int:
        groups = len(layout.windows)
        return layout.bytes_per_token(spec, 2) // groups * (groups + layout.windows.count(None))

    return min(layouts, key=cost)


def _deal(windows: list[int | None], parts: list[int], groups: int) -> CacheLayout:
    """Deal the layers into groups, widest window first, so a group keeps what its first needs."""
    kinds = list(zip(windows, parts, strict=True))
    bundles = []  # each has the layers that fill a block of one tensor
    for window, count in sorted(dict.fromkeys(kinds), key=lambda kind: -(kind[0] or math.inf)):
        layers = [layer for layer, kind in enumerate(kinds) if kind == (window, count)]
        bundles += [layers[first : first + count] for first in range(0, len(layers), count)]
    size = math.ceil(len(bundles) / groups)
    place_of = {
        layer: LayerPlace(rank // size, rank % size, part, parts[layer])
        for rank, bundle in enumerate(bundles)
        for part, layer in enumerate(bundle)
    }
    return CacheLayout(
        windows=tuple(windows[bundle[0]] for bundle in bundles[::size]),
        places=tuple(place_of[layer] for layer in range(len(windows))),
    )
