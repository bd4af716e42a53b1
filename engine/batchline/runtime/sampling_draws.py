"""The rows that are not greedy: their settings as arrays for the device, and their tokens."""

import importlib.util
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchline.runtime.sampling_filters import Filters, find_cutoffs
from batchline.sampling_params import SamplingParams
from batchline_kernels.noise_race import Draws, noise_race

GREEDY_BELOW = 1e-5
UNIFORM_ABOVE = 1e30  # the inverse must stay above zero in float32, or -inf logits become NaN
SORT_ABOVE = 1024  # a larger top_k joins the sorted rows, so that it does not widen the others


class Row(NamedTuple):
    """How to choose one token."""

    params: SamplingParams
    stream: tuple[int, ...]  # names the request's random numbers
    output_index: int

    @property
    def is_greedy(self) -> bool:
        params = self.params
        return params.temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p == 0

    def noise_key(self) -> bytes:
        """From the stream and the position alone, so batching and preemption cannot change it."""
        name = ",".join(map(hex, (*self.stream, self.output_index)))  # decimal has a length limit
        return blake2b(name.encode(), digest_size=8).digest()


class FilterGroup(NamedTuple):
    draws: slice
    width: int  # how many logits of each row to rank


class DrawPlan(NamedTuple):
    arrays: list[NDArray[np.int32]]  # to upload, for `draw`
    groups: list[FilterGroup]


def plan_draws(rows: Sequence[Row], vocab: int) -> DrawPlan | None:
    """Puts rows that cost the same side by side. None if every row is greedy."""
    top_k = {
        index: min(row.params.top_k or vocab, vocab)
        for index, row in enumerate(rows)
        if not row.is_greedy
    }
    if not top_k:
        return None
    unfiltered: list[int] = []
    narrow: list[int] = []
    wide: list[int] = []
    for index, kept in top_k.items():
        if kept == vocab and rows[index].params.top_p == 1:
            unfiltered.append(index)
        else:
            (narrow if kept <= SORT_ABOVE else wide).append(index)

    order = unfiltered + narrow + wide
    groups = []
    if narrow:
        draws = slice(len(unfiltered), len(unfiltered) + len(narrow))
        groups.append(FilterGroup(draws, width=max(top_k[index] for index in narrow)))
    if wide:
        groups.append(FilterGroup(slice(-len(wide), None), width=vocab))

    params = [rows[index].params for index in order]
    inverse_temperatures = [1 / min(each.temperature, UNIFORM_ABOVE) for each in params]
    arrays = [
        np.array(order, np.int32),
        np.frombuffer(b"".join(rows[index].noise_key() for index in order), np.int32),
        np.array(inverse_temperatures, np.float32).view(np.int32),
        np.array([top_k[index] - 1 for index in order], np.int32),
        np.array([each.top_p for each in params], np.float64).view(np.int32),
    ]
    return DrawPlan(arrays, groups)


def draw(
    logits: Tensor,
    best_logits: Tensor,
    best_tokens: Tensor,
    uploaded: Sequence[Tensor],
    groups: Sequence[FilterGroup],
) -> Tensor:
    """Every row's token: `best_tokens`, with those of the planned rows drawn instead."""
    rows, keys, inverse_temperatures, last_ranks, top_p = uploaded
    draws = Draws(
        rows=rows,
        keys=keys.view(-1, 2),
        inverse_temperatures=inverse_temperatures.view(torch.float32),
        best_logits=best_logits.index_select(0, rows).float(),
        floors=torch.full_like(rows, -torch.inf, dtype=torch.float32),
        last_ties=torch.zeros_like(rows),
    )
    for group, width in groups:
        filters = Filters(
            rows=rows[group],
            inverse_temperatures=draws.inverse_temperatures[group],
            last_ranks=last_ranks[group],
            top_p=top_p.view(torch.float64)[group],
        )
        draws.floors[group], draws.last_ties[group] = find_cutoffs(logits, filters, width)
    winners = _race_for(logits.device)(logits, draws)
    tokens = best_tokens.index_copy(0, rows.long(), winners)
    # A row that has overflowed, or that rules out every token, has no distribution to draw from.
    return tokens.where(best_logits.abs() < torch.inf, best_tokens)


def _race_for(device: torch.device) -> Callable[[Tensor, Draws], Tensor]:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from batchline_kernels.gpu.noise_race import noise_race as fused_race

        return fused_race
    return noise_race
