"""Which CUDA graphs there are, and which of them fits a batch."""

from bisect import bisect_left
from typing import NamedTuple

from batchline.runtime.batch import Batch
from batchline.spec.layers import ExpertMlpSpec, LayerSpec
from batchline.spec.memory import ElementBytes, StepSize, activation_bytes
from batchline.spec.model import ModelSpec

DECODE_BUCKETS = (1, 2, 4, 8, *range(16, 513, 16))
SMALL_MIXED_BUCKETS = (16, 32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
# Four to each doubling, so padding adds at most a quarter. `max_graph_tokens` says how many to use.
LARGE_MIXED_BUCKETS = tuple(size * step for step in (256, 512, 1024) for size in (5, 6, 7, 8))
MIXED_BUCKETS = SMALL_MIXED_BUCKETS + LARGE_MIXED_BUCKETS
MAX_PREFILLS = 16  # in a graph, each costs idle programs whether the step has it or not

# A dense layer's Triton wrappers and dispatch, as bench/host_overhead.py measures them.
LAYER_DISPATCH_US = 180
# Doubled as an allowance for PyTorch's calls and the driver's, which only a GPU could time.
LAYER_LAUNCH_S = 2 * LAYER_DISPATCH_US * 1e-6
PEAK_FLOPS = 989e12  # an H100's, in 16 bits. A slower GPU has more graphs than it needs
MAX_GRAPH_BYTES = 2**29  # the graphs keep their activations, beside those of eager steps


class GraphShape(NamedTuple):
    tokens: int
    table_width: int
    prefills: bool = False  # it has room for prompts and chunks beside the decodes
    cascade: bool = False  # its decodes attend to their shared prefixes together


class GraphShapes:
    def __init__(
        self,
        *,
        max_seqs: int,
        max_mixed_tokens: int,
        table_width: int,
        narrow_up_to: int = 0,
        cascade: bool = False,
        speculates: bool = False,
    ) -> None:
        """Choose the buckets. `max_mixed_tokens` is zero if prefills cannot be in a graph.

        flash-attn deals out the table's width among its splits, whatever the true lengths, so a
        table as wide as the model's context leaves every key to the first few. Buckets of at most
        `narrow_up_to` decodes therefore get a graph for each power of two of that width.

        If the engine `speculates`, every sequence may be a chunk, and every token may be sampled.
        """
        self.max_seqs = max_seqs
        self.table_width = table_width
        self.cascade = cascade and max_seqs > 1
        self._decode_buckets = _up_to(DECODE_BUCKETS, max_seqs)
        self._mixed_buckets = _up_to(MIXED_BUCKETS, max_mixed_tokens)
        self.max_prefills = max_seqs if speculates else min(max_seqs, MAX_PREFILLS)
        self.max_sampled = max([max_seqs, *self._mixed_buckets]) if speculates else max_seqs
        self._narrow_up_to = narrow_up_to
        self._narrow_widths = [2**power for power in range((table_width - 1).bit_length())]

    def all(self) -> list[GraphShape]:
        """Return every shape, largest first, so that later graphs fit in earlier ones' memory."""
        shapes = [GraphShape(size, self.table_width, prefills=True) for size in self._mixed_buckets]
        for size in self._decode_buckets:
            shapes += [GraphShape(size, width) for width in self._widths(size)]
        if self.cascade:
            shapes += [shape._replace(cascade=True) for shape in shapes if shape.tokens > 1]
        return sorted(shapes, reverse=True)

    def fit(self, batch: Batch) -> GraphShape | None:
        shape = self._fit_sizes(batch)
        if shape is None or batch.cascade is None:
            return shape
        return shape._replace(cascade=True) if self.cascade else None

    def _fit_sizes(self, batch: Batch) -> GraphShape | None:
        prefills = [group for group in (batch.prompts, batch.chunks, batch.mixed) if group]
        groups = [batch.decodes, *prefills] if batch.decodes else prefills
        width = max(group.block_table.shape[1] for group in groups)
        buckets = self._mixed_buckets if prefills else self._decode_buckets
        index = bisect_left(buckets, batch.tokens.shape[0])
        seqs = sum(group.kv_lens.shape[0] for group in groups)
        if index == len(buckets) or width > self.table_width or seqs > self.max_seqs:
            return None
        size = buckets[index]
        if not prefills:
            return GraphShape(size, next(each for each in self._widths(size) if each >= width))
        is_crowded = not batch.mixed and prefills[0].kv_lens.shape[0] > self.max_prefills
        # A graph would absorb a long chunk's latent attention, at several times the arithmetic.
        expands_context = batch.prompts and batch.prompts.has_context
        if len(prefills) > 1 or is_crowded or expands_context:
            return None
        return GraphShape(size, self.table_width, prefills=True)

    def min_width(self, shape: GraphShape) -> int:
        """Return the width of the narrowest block table for which this graph is chosen."""
        narrower = [each for each in self._widths(shape.tokens) if each < shape.table_width]
        return max(narrower, default=0) + 1

    def _widths(self, size: int) -> list[int]:
        narrower = self._narrow_widths if size <= self._narrow_up_to else []
        return [*narrower, self.table_width]


def max_graph_tokens(spec: ModelSpec, element_bytes: int, max_seq_len: int) -> int:
    """Return the first bucket at which a step's matrix products take longer than its launches.

    `spec` is one rank's share. The estimate is rough, so every model gets the small buckets.
    """
    # A layer of experts has about twice the launches.
    layers = sum(2 if isinstance(layer.mlp, ExpertMlpSpec) else 1 for layer in spec.layers)
    token_flops = sum(2 * _active_parameters(layer, spec.hidden) for layer in spec.layers)
    break_even = layers * LAYER_LAUNCH_S * PEAK_FLOPS / token_flops
    sizes = ElementBytes(layer_weights=0, activations=element_bytes, cache=0, logit=0)
    token_bytes = activation_bytes(spec, sizes, StepSize(tokens=1, sampling_rows=0))
    limit = min(MAX_GRAPH_BYTES // token_bytes, MAX_PREFILLS * max_seq_len)

    tokens = SMALL_MIXED_BUCKETS[-1]
    for larger in LARGE_MIXED_BUCKETS:
        if tokens < break_even and larger <= limit:
            tokens = larger
    return tokens


def _active_parameters(layer: LayerSpec, hidden: int) -> int:
    return layer.attention.parameters(hidden) + layer.mlp.active_parameters(hidden)


def _up_to(buckets: tuple[int, ...], limit: int) -> list[int]:
    limit = min(limit, buckets[-1])
    return [*(size for size in buckets if size < limit), limit] if limit else []
