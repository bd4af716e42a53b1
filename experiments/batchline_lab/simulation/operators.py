"""Counts the work in a step and in each of its operators, and turns work into time."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from batchline.scheduling.plan import Span
from batchline.scheduling.shared_prefixes import CascadeRule, shared_prefixes
from batchline.spec.layers import LatentAttentionSpec, Matrix

MAX_COST_S = 1000
GRAPH_TOKENS = 512  # in vLLM's largest CUDA graph

Coefficient = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Seconds = Annotated[Coefficient, Field(le=MAX_COST_S)]


class Work(NamedTuple):
    bytes: float
    flops: float = 0.0
    items: float = 0.0  # things with a cost each, beyond their bytes and FLOPs
    depth: float = 0.0  # the length of a loop that more SMs cannot shorten


class Roofline(NamedTuple):
    """A curve gives an operator's time in seconds.

    Memory and compute do not overlap at a `sharpness` of 1, and overlap wholly as it grows.
    """

    fixed: Seconds = 0.0
    per_byte: Seconds = 0.0
    per_flop: Seconds = 0.0
    per_item: Seconds = 0.0
    per_depth: Seconds = 0.0
    sharpness: Annotated[Coefficient, Field(ge=1)] = 1.0

    def time(self, work: Work) -> float:
        fixed, per_byte, per_flop, per_item, per_depth, sharpness = self
        size, flops, items, depth = work
        memory = size * per_byte
        compute = flops * per_flop
        if sharpness > 20 and (larger := max(memory, compute)):  # the powers would round to 0
            ratio = min(memory, compute) / larger
            overlapped = larger * (1 + ratio**sharpness) ** (1 / sharpness)
        else:
            overlapped = (memory**sharpness + compute**sharpness) ** (1 / sharpness)
        seconds: float = fixed + overlapped + items * per_item + depth * per_depth
        return seconds


class Heads(NamedTuple):
    """These are the attention heads that one GPU holds."""

    query: int
    kv: int
    dim: float  # the mean of a key's size and a value's
    token_bytes: int  # of the cache, without its scales


def grouped_heads(query: int, kv: int, dim: int, element_bytes: int) -> Heads:
    return Heads(query, kv, dim, token_bytes=2 * kv * dim * element_bytes)


def latent_heads(attention: LatentAttentionSpec, element_bytes: int, absorbed: bool) -> Heads:
    """Return the heads of latent attention, which reads an entry once as both key and value."""
    key_dim = attention.entry_dim if absorbed else attention.head_dim
    value_dim = attention.kv_rank if absorbed else attention.value_dim
    token_bytes = attention.entry_dim * element_bytes
    return Heads(attention.heads, kv=1, dim=(key_dim + value_dim) / 2, token_bytes=token_bytes)


def gemm(rows: int, matrix: Matrix, weight_bytes: int, row_tile: int) -> Work:
    computed_rows = math.ceil(rows / row_tile) * row_tile
    return Work(
        bytes=matrix.parameters * weight_bytes,
        flops=2 * computed_rows * matrix.parameters,
        items=rows * (matrix.inputs + matrix.outputs),
        depth=matrix.inputs,
    )


def experts(hidden: int, width: int, rows: float, reached: float, weight_bytes: float) -> Work:
    """Return the work of the `reached` experts. A token is a row for each of its experts."""
    parameters = 3 * hidden * width
    return Work(
        bytes=reached * parameters * weight_bytes,
        flops=2 * rows * parameters,
        items=rows * (2 * hidden + 3 * width),
        depth=hidden + width,
    )


def prefill_attention(
    heads: Heads, queries: float, keys: float, pairs: float, longest: float
) -> Work:
    """Return the work of a step's prompt chunks, whose masks leave `pairs` (query, key) pairs."""
    return Work(
        bytes=keys * heads.token_bytes,
        flops=4 * pairs * heads.query * heads.dim,
        items=queries * heads.query * heads.dim,
        depth=longest,
    )


def decode_attention(heads: Heads, seqs: int, keys: float) -> Work:
    query_heads, kv_heads, dim, token_bytes = heads
    kv_bytes = keys * token_bytes
    flops = 4 * keys * query_heads * dim
    # Past about a thousand keys, a kernel splits the sequence.
    depth = keys / seqs if keys < 1024 * seqs else 1024
    return tuple.__new__(Work, (kv_bytes, flops, seqs * kv_heads, depth))  # quicker than Work(...)


def all_reduce(message_bytes: float) -> Work:
    """Return an all-reduce's work. The root follows the bend from latency to bandwidth."""
    return Work(message_bytes, items=math.sqrt(message_bytes))


def elementwise(
    tokens: int, hidden: int, intermediate: int, rotated: int, element_bytes: int
) -> list[Work]:
    """Return the work of a layer's two norms and adds, its rotary embedding and activation."""
    widths = (4 * hidden, 4 * hidden, 2 * rotated, 3 * intermediate)
    return [Work(tokens * width * element_bytes) for width in widths if width]


def experts_reached(tokens: int, experts: int, active: int, spread: float) -> float:
    """Return the expected number of experts that get at least one of the step's tokens.

    A token chooses an expert with a probability whose mean is `active / experts`. Over the experts
    that probability has a beta distribution, of shape 1 / spread**2. So `spread` is about the
    coefficient of variation of the experts' loads, and at 0 all are equally popular.
    """
    share = active / experts
    if spread == 0 or share == 1:
        return experts * (1 - (1 - share) ** tokens)
    chosen = 1 / spread**2
    passed = chosen * (1 - share) / share
    log_missed = _log_rising(passed, tokens) - _log_rising(chosen + passed, tokens)
    return experts * (1 - math.exp(log_missed))


def _log_rising(base: float, factors: int) -> float:
    """Return the logarithm of base * (base + 1) * ..., with that many factors."""
    return math.lgamma(base + factors) - math.lgamma(base)


class AttentionWork(NamedTuple):
    """Holds the totals of a step's attention, for the layers with one window."""

    decodes: int  # spans of one token, or of one with draft tokens
    decode_keys: float
    queries: int  # tokens of the longer spans
    keys: float
    pairs: float  # (query, key) pairs that their masks leave
    longest: float  # of their contexts
    useful_pairs: float  # of all spans
    draft_tokens: int = 0  # the decodes' further tokens, which share their reading of the keys


def attention_work(spans: Sequence[Span], window: int | None) -> AttentionWork:
    reach = window or math.inf
    decodes = queries = draft_tokens = 0
    decode_keys = keys = pairs = longest = useful_pairs = 0.0
    for span in spans:
        start = span.start
        length = len(span.tokens)
        if length == 1:
            seen = start + 1 if start < reach else reach
            decodes += 1
            decode_keys += seen
            useful_pairs += seen * span.useful
            continue
        context = min(start, reach) + length
        if start >= span.prompt_length and span.useful and not span.recomputed:
            seen = length * context
            decodes += 1
            decode_keys += context
            draft_tokens += length - 1
        else:
            seen = visible_pairs(start + length, reach) - visible_pairs(start, reach)
            queries += length
            keys += context
            pairs += seen
            longest = max(longest, context)
        useful_pairs += seen * span.useful / length
    return AttentionWork(
        decodes, decode_keys, queries, keys, pairs, longest, useful_pairs, draft_tokens
    )


def visible_pairs(tokens: int, reach: float) -> float:
    ramp = min(tokens, reach)
    return ramp * (ramp + 1) / 2 + (tokens - ramp) * ramp


class CascadeWork(NamedTuple):
    """Holds the totals of a step's shared prefixes."""

    prefixes: int
    members: int
    keys: int  # each prefix's once
    pairs: int  # each prefix's once for each member: the keys that leave the decodes


def cascade_work(spans: Sequence[Span], rule: CascadeRule) -> CascadeWork | None:
    """Return the work on shared prefixes, or None where the engine would decode plainly."""
    decodes = [span for span in spans if len(span.tokens) == 1]
    tables = [span.blocks for span in decodes]
    found = shared_prefixes(tables, cached=[span.start for span in decodes], rule=rule)
    if not found:
        return None
    return CascadeWork(
        prefixes=len(found),
        members=sum(len(prefix.members) for prefix in found),
        keys=sum(prefix.keys for prefix in found),
        pairs=sum(len(prefix.members) * prefix.keys for prefix in found),
    )


class StepWork(NamedTuple):
    """Holds all that a step's cost depends on."""

    spans: int
    samples: int  # spans that need logits
    useful_tokens: int
    attention: Sequence[AttentionWork]  # for each of the model's `windows`
    cascade: CascadeWork | None = None  # of the layers with the widest window

    @property
    def is_eager(self) -> bool:
        """Return whether no CUDA graph holds the step, so the host launches each kernel."""
        tokens = self.attention[0]
        return tokens.queries > 0 and tokens.queries + tokens.decodes > GRAPH_TOKENS
