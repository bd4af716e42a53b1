"""Sums up a step's spans into the few totals that its cost depends on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from batchline.scheduling.plan import Span
from batchline.scheduling.shared_prefixes import CascadeRule, shared_prefixes

GRAPH_TOKENS = 512  # in vLLM's largest CUDA graph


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
            seen = _visible_pairs(start + length, reach) - _visible_pairs(start, reach)
            queries += length
            keys += context
            pairs += seen
            longest = max(longest, context)
        useful_pairs += seen * span.useful / length
    return AttentionWork(
        decodes, decode_keys, queries, keys, pairs, longest, useful_pairs, draft_tokens
    )


def _visible_pairs(tokens: int, reach: float) -> float:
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
