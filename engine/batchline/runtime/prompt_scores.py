"""Log-probabilities of prompt tokens. A long prompt's logits never exist all at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.operations import Linear
from batchline.runtime.block_tables import integers
from batchline.runtime.sampler import read_scores, score
from batchline.runtime.transfers import Download, upload
from batchline.sampling_params import MAX_LOGPROBS
from batchline.scheduling.plan import Span, SpanResult

# Scoring takes at most 12 bytes a logit. So this many rows fit in what the KV pool leaves free
# for sampling one row, which is `kv_cache.BYTES_PER_LOGIT`.
ROWS_PER_SLOT = 4
MOST_ROWS = 256


class PromptScores(NamedTuple):
    spans: Sequence[Span]
    download: Download  # `score`'s table, with a row for each target

    def added_to(self, results: Sequence[SpanResult]) -> list[SpanResult]:
        """`results` has one for each span."""
        ids, logprobs = read_scores(self.download.read().numpy())
        completed = []
        first = 0
        for span, result in zip(self.spans, results, strict=True):
            past = first + len(span.targets)
            asked = (slice(first, past), slice(1 + (span.params.prompt_logprobs or 0)))
            rows = zip(ids[asked].tolist(), logprobs[asked].tolist(), strict=True)
            by_token = [dict(zip(*row, strict=True)) for row in rows]
            completed.append(result._replace(target_logprobs=by_token))
            first = past
        return completed


def score_prompts(
    *,
    hidden: Tensor,
    spans: Sequence[Span],
    head: Linear,
    vocab: int,
    slots: int,
) -> PromptScores:
    """`hidden` has a row for each target of each span."""
    (targets,) = upload([integers([t for span in spans for t in span.targets])], hidden.device)
    alternatives = any(span.params.prompt_logprobs for span in spans if span.targets)
    width = min(MAX_LOGPROBS, vocab) if alternatives else 0  # fixed, as in the sampler
    rows = min(slots * ROWS_PER_SLOT, MOST_ROWS)
    pieces = zip(hidden.split(rows), targets.long().split(rows), strict=True)
    tables = [score(head(states), tokens, width) for states, tokens in pieces]
    return PromptScores(spans, Download(torch.cat(tables, dim=1)))
