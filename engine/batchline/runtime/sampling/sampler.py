"""Chooses a token for each row of logits, and scores sampled and prompt tokens, on the device.

Sampling takes at most one upload and exactly one download a step, and no operation is per row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchline.model.operations import Linear
from batchline.runtime.block_tables import integers
from batchline.runtime.device import Download, upload
from batchline.runtime.sampling.draws import Row, draw, plan_draws
from batchline.sampling_params import MAX_LOGPROBS
from batchline.scheduling.plan import Span, SpanResult

# Scoring takes at most 12 bytes a logit. So this many rows fit in what the KV pool leaves free
# for sampling one row, which is `kv_cache.BYTES_PER_LOGIT`.
ROWS_PER_SLOT = 4
MAX_SCORED_ROWS = 256


class Sampled(NamedTuple):
    tokens: Tensor  # (rows,)
    download: Download  # the tokens, then `score`'s table if any row was scored
    alternatives: dict[int, int | None]  # for each scored row, in order: how many it asked for

    def read(self) -> list[SpanResult]:
        tokens, table = np.split(self.download.read().numpy(), [len(self.tokens)])
        results = [SpanResult(tokens=(token,)) for token in tokens.tolist()]
        if not self.alternatives:
            return results
        ids, logprobs = read_scores(table.reshape(2, len(self.alternatives), -1))
        for line, (row, count) in enumerate(self.alternatives.items()):
            if count is not None:
                asked = (line, slice(count + 1))
                by_token = dict(zip(ids[asked].tolist(), logprobs[asked].tolist(), strict=True))
                results[row] = results[row]._replace(logprobs=(by_token,))
        return results


def sample(logits: Tensor, spans: Sequence[Span], engine_seed: int) -> Sampled:
    """Sample from logits that have a row for each sampled position of each span."""
    rows = [row_after(span, index, engine_seed) for span in spans for index in span.sampled]
    return sample_rows(logits, rows)


def row_after(span: Span, index: int, engine_seed: int) -> Row:
    """Return how to choose the successor of the span's token at `index`."""
    seed = span.params.seed
    return Row(
        params=span.params,
        stream=(engine_seed, span.request_id) if seed is None else (seed,),
        output_index=span.positions[index] + 1 - span.prompt_length,
    )


def sample_rows(logits: Tensor, rows: Sequence[Row]) -> Sampled:
    """Choose a token for each row of `logits`, which is (rows, vocab) and is not changed."""
    best_logits, tokens = _best(logits)
    plan = plan_draws(rows, vocab=logits.shape[1])
    scored = [index for index, row in enumerate(rows) if row.params.logprobs is not None]
    selection: Tensor | slice
    if plan:
        selection, *uploaded = upload([np.array(scored, np.int32), *plan.arrays], logits.device)
        tokens = draw(logits, best_logits, tokens, uploaded=uploaded, groups=plan.groups)
    if not scored:
        return Sampled(tokens, Download(tokens), alternatives={})
    if not plan:
        scored, selection = _select_without_upload(scored, logits.device)

    alternatives = {index: rows[index].params.logprobs for index in scored}
    # Never the largest count in the batch: that would let a neighbour change the order of ties.
    width = min(MAX_LOGPROBS, logits.shape[1]) if any(alternatives.values()) else 0
    table = score(_take(logits, selection), _take(tokens, selection), width)
    return Sampled(tokens, Download(torch.cat([tokens, table.flatten()])), alternatives)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit and its token. Of equal logits, the first wins."""
    if not (logits.is_cpu and logits.dtype == torch.float32):
        return logits.max(-1)
    values = logits.numpy()  # NumPy's search is vectorised, and PyTorch's is not
    tokens = values.argmax(-1)
    return torch.from_numpy(values[np.arange(len(values)), tokens]), torch.from_numpy(tokens)


def _select_without_upload(
    rows: list[int], device: torch.device
) -> tuple[list[int], Tensor | slice]:
    """Return the rows to score and their index. A GPU scores those between too, to save a copy."""
    covering = list(range(rows[0], rows[-1] + 1))
    if device.type == "cpu" and rows != covering:
        return rows, torch.tensor(rows)
    return covering, slice(rows[0], rows[-1] + 1)


def _take(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


def score(logits: Tensor, tokens: Tensor, width: int) -> Tensor:
    """Score the chosen token and the `width` likeliest, before temperature and filters.

    The result is (2, rows, 1 + width) int64: the ids, and the bits of their float32 logprobs.
    """
    ids = torch.cat([tokens[:, None], logits.topk(width).indices], dim=1)
    logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, ids)
    return torch.stack([ids, logprobs.view(torch.int32).long()])


def read_scores(table: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the ids and the log-probabilities in a table from `score`."""
    ids, bits = table
    return ids, bits.astype(np.int32).view(np.float32)


class PromptScores(NamedTuple):
    spans: Sequence[Span]
    download: Download  # `score`'s table, with a row for each target

    def added_to(self, results: Sequence[SpanResult]) -> list[SpanResult]:
        """Return each span's result, with its targets' log-probabilities added."""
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
    hidden: Tensor, spans: Sequence[Span], head: Linear, vocab: int, slots: int
) -> PromptScores:
    """Score the spans' targets, a few rows at a time, so a long prompt's logits never all exist."""
    (targets,) = upload([integers([t for span in spans for t in span.targets])], hidden.device)
    alternatives = any(span.params.prompt_logprobs for span in spans if span.targets)
    width = min(MAX_LOGPROBS, vocab) if alternatives else 0  # fixed, as in the sampler
    rows = min(slots * ROWS_PER_SLOT, MAX_SCORED_ROWS)
    parts = zip(hidden.split(rows), targets.long().split(rows), strict=True)
    tables = [score(head(states), tokens, width) for states, tokens in parts]
    return PromptScores(spans, Download(torch.cat(tables, dim=1)))
