"""Quest (Tang et al., 2024): read the blocks whose keys could score highest."""

import math

import torch
from torch import Tensor

from batchline.sparse.rule import SparseRule


class Quest(SparseRule):
    def summarise(self, keys: Tensor) -> Tensor:
        """Keep the least and the greatest value of each of the keys' elements."""
        return torch.cat([keys.amin(dim=2), keys.amax(dim=2)], dim=-1)

    def choose(self, q: Tensor, summaries: Tensor, newest: Tensor, count: int) -> Tensor:
        # A negative element of q scores most with the least key, and a positive with the greatest.
        by_sign = torch.cat([q.clamp(max=0), q.clamp(min=0)], dim=-1)
        bounds = (by_sign.float() @ summaries.float().mT).amax(dim=2)  # over a KV head's queries
        place = torch.arange(bounds.shape[-1], device=q.device)
        bounds = bounds.masked_fill(place > newest, -math.inf)
        bounds = bounds.masked_fill((place == 0) | (place == newest), math.inf)
        return bounds.topk(count).indices
