"""Steps that between them reach every compiled form of every kernel, and every graph."""

from collections.abc import Iterator
from itertools import count, islice, product
from typing import NamedTuple

from batchline.runtime.graphs.shapes import GraphShape, GraphShapes
from batchline.sampling_params import SamplingParams
from batchline.scheduling.plan import DraftTokens, Plan, synthetic_span
from batchline.scheduling.shared_prefixes import MIN_SHARED_KEYS

# A kernel is compiled one way if its keys can be split, and another if they cannot. That depends
# on the table's width, and for a chunk on whether it fills a tile. These are past both thresholds.
LONG_CONTEXT = 2048
FULL_TILE_TOKENS = 128
SAMPLINGS = (SamplingParams(), SamplingParams(top_k=2, top_p=0.5, logprobs=1))


class SpanSize(NamedTuple):
    cached: int
    tokens: int


class WarmUp(NamedTuple):
    """Makes the warm-up's plans. They read unwritten slots, so zero the blocks first."""

    block_size: int
    num_blocks: int  # of the pool, for all groups of layers together
    max_seq_len: int
    max_step_tokens: int
    vocab: int
    layer_groups: int
    trees: bool
    min_expanding_tokens: int | None = None  # of latent attention

    def kernel_plans(self) -> Iterator[Plan]:
        long_context = min(self.max_seq_len, max(LONG_CONTEXT, 2 * self.block_size))
        wanted = [1, 3 if self.trees else 2, FULL_TILE_TOKENS]  # a fork takes three tokens
        if (expanding := self.min_expanding_tokens) and expanding < long_context:
            wanted.append(expanding)
        lengths = {min(each, self.max_step_tokens, self.max_seq_len) for each in wanted}
        for length, context in product(sorted(lengths), (0, 1, long_context)):
            size = SpanSize(cached=min(context, long_context - length), tokens=length)
            plans = [self._plan([size])]
            if length > 1 and context:
                plans.append(self._plan([SpanSize(0, 1), size]))
            yield from plans
            if self.trees and length > 2 and size.cached:
                yield from map(_with_a_fork, plans)
        (span,) = self._plan([SpanSize(0, 1)]).spans
        for params in SAMPLINGS:
            yield Plan((span._replace(params=params),))

    def cascade_plans(self, max_seqs: int) -> Iterator[Plan]:
        """Yield steps on short and long prefixes, each with short tails and with a long one."""
        max_members = min(FULL_TILE_TOKENS, max_seqs, self.max_step_tokens)
        long_prefix = max(LONG_CONTEXT, 2 * self.block_size)
        for members, shared in ((max_members, self._short_prefix()), (2, long_prefix)):
            shared = min(shared, self.max_seq_len - 1)
            for longest in (shared, min(shared + LONG_CONTEXT // 4, self.max_seq_len - 1)):
                yield self._plan([SpanSize(shared, 1)] * (members - 1) + [SpanSize(longest, 1)])

    def graph_plans(self, shapes: GraphShapes) -> Iterator[Plan]:
        for shape in shapes.all():
            if shape.cascade:
                yield self._plan(self._sharing_spans(shape, shapes.max_seqs))
            elif shape.prefills:
                yield self._plan(self._mixed_spans(shape, shapes.max_seqs))
            else:
                cached = (shapes.min_width(shape) - 1) * self.block_size
                yield self._plan([SpanSize(cached, 1)] * shape.tokens)

    def _short_prefix(self) -> int:
        return -(-MIN_SHARED_KEYS // self.block_size) * self.block_size

    def _sharing_spans(self, shape: GraphShape, max_seqs: int) -> list[SpanSize]:
        """Fill the graph with decodes on one prefix. They share it, since it is all block 0."""
        decode = SpanSize(min(self.max_seq_len - 1, self._short_prefix()), 1)
        if not shape.prefills:
            return [decode] * shape.tokens
        prompts = max(1, min(len(self._prompts(shape.tokens - 2)), max_seqs - 2))
        decodes = min(max_seqs - prompts, shape.tokens - 2)
        return [decode] * decodes + self._prompts(shape.tokens - decodes)[:prompts]

    def _mixed_spans(self, shape: GraphShape, max_seqs: int) -> list[SpanSize]:
        """Fill the graph with prompts, and a decode if there is room for one."""
        sizes = self._prompts(shape.tokens)
        if len(sizes) < max_seqs and sizes[0].tokens > 2:
            sizes[0] = SpanSize(0, sizes[0].tokens - 1)
            sizes.append(SpanSize(0, 1))
        return sizes

    def _prompts(self, tokens: int) -> list[SpanSize]:
        """Return the fewest prompts that hold this many tokens."""
        firsts = range(0, tokens, self.max_seq_len)
        return [SpanSize(0, min(self.max_seq_len, tokens - first)) for first in firsts]

    def _plan(self, sizes: list[SpanSize]) -> Plan:
        """Return a plan of these sizes. Block 0 stands for every block that is only read."""
        fresh = count(1)
        spans = []
        for number, (cached, tokens) in enumerate(sizes):
            read = cached // self.block_size
            written = -(-(cached + tokens) // self.block_size) - read
            own = [each % self.num_blocks for each in islice(fresh, written * self.layer_groups)]
            blocks = (0,) * read * self.layer_groups + tuple(own)
            span = synthetic_span(cached, tokens, blocks, number)
            spans.append(span._replace(prompt_length=cached) if tokens == 1 else span)  # a decode
        if next(fresh) > self.num_blocks:
            return Plan(tuple(spans))  # they share slots, which does no harm while tokens are alike
        # Varied tokens, so that a graph's wrong attention would show in its first comparison.
        varied = (each % self.vocab for each in count())
        return Plan(
            tuple(each._replace(tokens=tuple(islice(varied, each.useful))) for each in spans)
        )


def _with_a_fork(plan: Plan) -> Plan:
    """Return the plan with its last two tokens turned into sibling draft tokens."""
    *others, span = plan.spans
    root = len(span.tokens) - 3
    forked = span._replace(
        positions=(*span.positions[:-1], span.positions[-2]),
        sample_at=root,
        drafts=DraftTokens(parents=(root, root), in_place=1),
    )
    return Plan((*others, forked))
