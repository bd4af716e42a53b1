"""A baseline for sparse rules: read the first block and the newest ones, whatever the query."""

import torch

from batchline import SparseRule


class Recent(SparseRule):
    def summarise(self, keys):
        return keys[:, :, 0, :0]  # it keeps nothing

    def choose(self, q, summaries, newest, count):
        recent = newest - torch.arange(count - 1, device=q.device)
        return torch.cat([torch.zeros_like(newest), recent], dim=-1).expand(-1, q.shape[1], -1)
