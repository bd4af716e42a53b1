"""Draws the tokens of the rows that are not greedy, by Gumbel-max after top-k and top-p.

A filter is expressed as the last token that a row keeps. Of equal logits the lower id ranks first.
"""

import importlib.util
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchline.sampling_params import SamplingParams
from batchline_kernels.layer_reference import Draws, gumbel_max

GREEDY_BELOW = 1e-5
UNIFORM_ABOVE = 1e30  # the inverse must stay above zero in float32, or -inf logits become NaN
SORT_ABOVE = 1024  # a larger top_k joins the sorted rows, so that it does not widen the others
# Masses are integers, whose sums are exact. A GPU orders a float sum by the shape of the batch.
BEST_TOKEN_MASS = 2.0**36


class Row(NamedTuple):
    """The settings and the random stream with which one token is chosen."""

    params: SamplingParams
    stream: tuple[int, ...]  # names the request's random numbers
    output_index: int

    @property
    def is_greedy(self) -> bool:
        params = self.params
        return params.temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p == 0

    def noise_key(self) -> bytes:
        """Hash only the stream and the position, so batching and preemption change no draw."""
        name = ",".join(map(hex, (*self.stream, self.output_index)))  # decimal has a length limit
        return blake2b(name.encode(), digest_size=8).digest()


class FilterGroup(NamedTuple):
    draws: slice
    width: int  # how many logits of each row to rank


class DrawPlan(NamedTuple):
    arrays: list[NDArray[np.int32]]  # to upload, for `draw`
    groups: list[FilterGroup]


def plan_draws(rows: Sequence[Row], vocab: int) -> DrawPlan | None:
    """Order the rows to be drawn by what their filters cost. Return None if all are greedy."""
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
    """Return `best_tokens`, with those of the planned rows replaced by draws."""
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
    drawn = _gumbel_max_for(logits.device)(logits, draws)
    tokens = best_tokens.index_copy(0, rows.long(), drawn)
    # A row that has overflowed, or that rules out every token, has no distribution to draw from.
    return tokens.where(best_logits.abs() < torch.inf, best_tokens)


def _gumbel_max_for(device: torch.device) -> Callable[[Tensor, Draws], Tensor]:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from batchline_kernels.gpu.layers.gumbel_max import gumbel_max as fused

        return fused
    return gumbel_max


class Filters(NamedTuple):
    """The top-k and top-p settings, with one entry for each filtered row."""

    rows: Tensor  # of the logits
    inverse_temperatures: Tensor
    last_ranks: Tensor  # top_k - 1, within the vocabulary
    top_p: Tensor  # float64


def find_cutoffs(logits: Tensor, filters: Filters, width: int) -> tuple[Tensor, Tensor]:
    """Return each row's lowest kept logit, and the highest id that it keeps at that logit.

    Only a row's `width` best logits are ranked, so that must cover its top_k.
    """
    logits = logits.index_select(0, filters.rows)
    ranked = _best_first(logits, width)
    last_rank = _last_kept_rank(ranked, filters)  # (rows, 1)
    floors = ranked.gather(1, last_rank)
    ties_kept = last_rank + 1 - (ranked > floors).sum(1, keepdim=True, dtype=torch.int32)
    ties_so_far = (logits == floors).int().cumsum_(1)
    last_ties = torch.searchsorted(ties_so_far, ties_kept.int())
    return floors.squeeze(1), last_ties.squeeze(1)


def _best_first(logits: Tensor, width: int) -> Tensor:
    """Return each row's `width` best logits. Without ids, the order of ties does not matter."""
    if width < logits.shape[1]:
        return logits.topk(width).values
    if logits.is_cpu:  # NumPy's sort is vectorised, and many times faster
        return torch.from_numpy(np.sort(logits.float().numpy())).flip(1)
    return logits.sort(descending=True).values


def _last_kept_rank(ranked: Tensor, filters: Filters) -> Tensor:
    """Return the first rank at which the mass reaches top_p of what top_k keeps."""
    last_ranks = filters.last_ranks.long()[:, None]
    mass = ranked - ranked[:, :1].float()
    mass *= filters.inverse_temperatures[:, None]
    mass = mass.exp_().mul_(BEST_TOKEN_MASS).long().cumsum_(1)
    wanted = mass.gather(1, last_ranks) * filters.top_p[:, None]
    return torch.searchsorted(mass, wanted.long()).minimum(last_ranks)
