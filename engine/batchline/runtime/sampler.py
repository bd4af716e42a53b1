"""Chooses a token for each row of logits, on the device. Only `read` waits for it."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.scheduling.plan import Span, SpanResult

GREEDY_BELOW = 1e-5  # smaller temperatures overflow the division


class Alternatives(NamedTuple):
    """The chosen token, then the likeliest, before temperature and filters."""

    ids: Tensor
    logprobs: Tensor


class Sampled(NamedTuple):
    tokens: Tensor  # (rows,)
    alternatives: dict[int, Alternatives]  # by row, where they were asked for

    def read(self) -> list[SpanResult]:
        results = [SpanResult(tokens=(token,)) for token in self.tokens.tolist()]
        for row, (ids, logprobs) in self.alternatives.items():
            by_token = dict(zip(ids.tolist(), logprobs.tolist(), strict=True))
            results[row] = results[row]._replace(logprobs=(by_token,))
        return results


def sample(logits: Tensor, spans: Sequence[Span], engine_seed: int) -> Sampled:
    """`spans` are those that sample, one for each row."""
    tokens = logits.argmax(-1)
    alternatives = {}
    for row, span in enumerate(spans):
        if span.params.temperature >= GREEDY_BELOW:
            tokens[row] = _draw(logits[row].float(), span, engine_seed)
        if span.params.logprobs is not None:
            logprobs = logits[row].float().log_softmax(-1)
            likeliest = logprobs.topk(min(span.params.logprobs, len(logprobs))).indices
            ids = torch.cat([tokens[row : row + 1], likeliest])
            alternatives[row] = Alternatives(ids, logprobs[ids])
    return Sampled(tokens, alternatives)


def _draw(logits: Tensor, span: Span, engine_seed: int) -> Tensor:
    params = span.params
    logits = logits / params.temperature
    if params.top_k is not None and params.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -torch.inf)
    probabilities = logits.softmax(-1)
    if params.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        mass_before = ranked.cumsum(0) - ranked
        probabilities.scatter_(0, order, ranked.masked_fill(mass_before >= params.top_p, 0))

    # An exponential race: unlike an inverse CDF, rounding in the logits seldom changes the winner.
    generator = torch.Generator(logits.device).manual_seed(_noise_seed(span, engine_seed))
    noise = torch.empty_like(probabilities).exponential_(generator=generator).clamp_(min=1e-30)
    return (probabilities / noise).argmax()


def _noise_seed(span: Span, engine_seed: int) -> int:
    """From the seed and the position alone, so batching and preemption cannot change the noise."""
    assert span.sample_at is not None
    output_index = span.positions[span.sample_at] + 1 - span.prompt_length
    stream = (engine_seed, span.request_id) if span.params.seed is None else span.params.seed
    digest = blake2b(repr((stream, output_index)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)
