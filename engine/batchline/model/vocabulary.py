"""The embedding and the head. Each rank holds the rows of its share of the vocabulary."""

import math

import torch.nn.functional as F
from torch import Tensor

from batchline.model.loader import Loader
from batchline.spec.model import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Vocabulary:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self._ranks = loader.ranks
        self._share = loader.share(spec.vocab)
        self._stored = spec.stored_vocab or spec.vocab

        def rows(name: str) -> Tensor:
            matrix = loader.tensor(name, self._share._replace(whole=self._stored), spec.hidden)
            missing = self._share.size - len(matrix)
            return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix

        # A tied matrix is stored under either name.
        has_embedding = loader.weights.has(EMBEDDING) or not spec.tied_head
        has_head = has_embedding and (loader.weights.has(HEAD) or not spec.tied_head)
        self._embedding = rows(EMBEDDING if has_embedding else HEAD)
        self._head = loader.operations.linear(rows(HEAD) if has_head else self._embedding, None)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._ranks.count == 1:
            return F.embedding(tokens, self._embedding)
        rows = tokens - self._share.start
        own_rows = rows.clamp(0, self._share.size - 1)
        found = F.embedding(own_rows, self._embedding)
        return self._ranks.sum(found.masked_fill_((rows != own_rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank gets them all, and so samples the same tokens."""
        if self._ranks.count == 1:
            logits = self._head(hidden)
            if self._stored < self._share.whole:  # a draft never proposes a token that it lacks
                logits[:, self._stored :] = -math.inf
            return logits
        return self._ranks.join_columns(self._head(hidden))[:, : self._share.whole].contiguous()
