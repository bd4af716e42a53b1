"""What attention has to do in a step: totals over its spans, for one window."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from batchline.scheduling.plan import Span


class AttentionWork(NamedTuple):
    decodes: int  # spans of one token, or of one with guesses
    decode_keys: float
    queries: int  # tokens of the longer spans
    keys: float
    pairs: float  # (query, key) pairs that their masks leave
    longest: float  # of their contexts
    useful_pairs: float  # of all spans
    guesses: int = 0  # the decodes' further tokens, which share their reading of the keys


def attention_work(spans: Sequence[Span], window: int | None) -> AttentionWork:
    reach = window or math.inf
    decodes = queries = guesses = 0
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
        if start >= span.prompt_length and span.useful and not span.recomputed:
            context = min(start, reach) + length
            seen = length * context
            decodes += 1
            decode_keys += context
            guesses += length - 1
        else:
            seen = _visible_pairs(start + length, reach) - _visible_pairs(start, reach)
            context = min(start, reach) + length
            queries += length
            keys += context
            pairs += seen
            longest = max(longest, context)
        useful_pairs += seen * span.useful / length
    return AttentionWork(decodes, decode_keys, queries, keys, pairs, longest, useful_pairs, guesses)


def _visible_pairs(tokens: int, reach: float) -> float:
    ramp = min(tokens, reach)
    return ramp * (ramp + 1) / 2 + (tokens - ramp) * ramp
