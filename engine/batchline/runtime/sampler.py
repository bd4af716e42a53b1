"""Chooses a token for each row of logits."""

from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from batchline.scheduling.request import Request

GREEDY_BELOW = 1e-5  # smaller temperatures overflow the division


def sample(logits: Tensor, requests: Sequence[Request], engine_seed: int) -> list[int]:
    """Also appends to `logprobs` of the requests that ask: the model's own, before temperature and filters."""
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests):
        if request.params.temperature >= GREEDY_BELOW:
            tokens[row] = _draw(logits[row].float(), request, engine_seed)
    chosen: list[int] = tokens.tolist()  # the one place where a step waits for the device
    for row, request in enumerate(requests):
        if request.params.logprobs is not None:
            logprobs = logits[row].float().log_softmax(-1)
            ids = [
                chosen[row],
                *logprobs.topk(min(request.params.logprobs, len(logprobs))).indices.tolist(),
            ]
            request.logprobs.append(dict(zip(ids, logprobs[ids].tolist(), strict=True)))
    return chosen


def _draw(logits: Tensor, request: Request, engine_seed: int) -> Tensor:
    params = request.params
    logits = logits / params.temperature
    if params.top_k is not None and params.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -torch.inf)
    probabilities = logits.softmax(-1)
    if params.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        probabilities.scatter_(
            0, order, ranked.masked_fill(ranked.cumsum(0) - ranked >= params.top_p, 0)
        )

    # The noise depends on the seed and the position alone, so batching and preemption cannot change it.
    stream = (engine_seed, request.id) if params.seed is None else params.seed
    digest = blake2b(repr((stream, len(request.output))).encode(), digest_size=7).digest()
    generator = torch.Generator(logits.device).manual_seed(int.from_bytes(digest))
    # An exponential race: unlike an inverse CDF, rounding in the logits seldom changes the winner.
    noise = torch.empty_like(probabilities).exponential_(generator=generator).clamp_(min=1e-30)
    return (probabilities / noise).argmax()
