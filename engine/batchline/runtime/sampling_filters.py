"""Top-k and top-p, as the last token that a row keeps. Of equal logits the lower id ranks first."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Masses are integers, whose sums are exact. A GPU orders a float sum by the shape of the batch.
BEST_TOKEN_MASS = 2.0**36


class Filters(NamedTuple):
    """One entry for each filtered row."""

    rows: Tensor  # of the logits
    inverse_temperatures: Tensor
    last_ranks: Tensor  # top_k - 1, within the vocabulary
    top_p: Tensor  # float64


class Cutoffs(NamedTuple):
    floors: Tensor  # the lowest logit that is kept
    last_ties: Tensor  # the highest id that is kept at that logit


def find_cutoffs(logits: Tensor, filters: Filters, width: int) -> Cutoffs:
    """Ranks the `width` best logits of each row, which must cover its top_k."""
    logits = logits.index_select(0, filters.rows)
    ranked = _best_first(logits, width)
    last_rank = _last_kept_rank(ranked, filters)  # (rows, 1)
    floors = ranked.gather(1, last_rank)
    ties_kept = last_rank + 1 - (ranked > floors).sum(1, keepdim=True, dtype=torch.int32)
    ties_so_far = (logits == floors).int().cumsum_(1)
    last_ties = torch.searchsorted(ties_so_far, ties_kept.int())
    return Cutoffs(floors.squeeze(1), last_ties.squeeze(1))


def _best_first(logits: Tensor, width: int) -> Tensor:
    """Values alone, so it does not matter how a sort orders ties."""
    if width < logits.shape[1]:
        return logits.topk(width).values
    if logits.is_cpu:  # NumPy's sort is vectorised, and many times faster
        return torch.from_numpy(np.sort(logits.float().numpy())).flip(1)
    return logits.sort(descending=True).values


def _last_kept_rank(ranked: Tensor, filters: Filters) -> Tensor:
    """The first at which the mass reaches top_p of what top_k keeps."""
    last_ranks = filters.last_ranks.long()[:, None]
    mass = ranked - ranked[:, :1].float()
    mass *= filters.inverse_temperatures[:, None]
    mass = mass.exp_().mul_(BEST_TOKEN_MASS).long().cumsum_(1)
    wanted = mass.gather(1, last_ranks) * filters.top_p[:, None]
    return torch.searchsorted(mass, wanted.long()).minimum(last_ranks)
