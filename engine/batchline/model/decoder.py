"""The forward pass over one flat stream of tokens. It knows nothing of requests or blocks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from batchline.model.experts import ExpertMlp
from batchline.model.layers import Attend, DenseMlp, Rotary, SelfAttention
from batchline.model.loader import Loader
from batchline.spec.layers import DenseMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class DecoderLayer(NamedTuple):
    attention: SelfAttention
    mlp: DenseMlp | ExpertMlp
    rotary: Rotary


class Decoder:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self.spec = spec
        self._operations = loader.operations
        self.ranks = loader.ranks
        # Layers that rotate alike share one Rotary, so a step computes its angles once.
        kinds = {(layer.attention.rotary, layer.attention.head_dim) for layer in spec.layers}
        self._rotaries = {kind: Rotary(*kind, loader.device) for kind in kinds}
        self.layers = [
            self._load_layer(layer, loader, f"model.layers.{index}")
            for index, layer in enumerate(spec.layers)
        ]
        self.final_norm = loader.tensor("model.norm.weight", spec.hidden)
        self.vocabulary = Vocabulary(spec, loader)
        self.head = self.vocabulary.logits
        loader.weights.check_all_taken()

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Sequence[Attend],
        wanted_rows: Tensor,
    ) -> Tensor:
        """Return the final hidden states of `wanted_rows`. `attends` has a function a layer."""
        add_and_norm = partial(self._operations.add_and_norm, eps=self.spec.norm_eps)
        x = self.vocabulary.embed(tokens)  # (tokens, hidden)
        angles = {rotary: rotary.angles(positions, x.dtype) for rotary in self._rotaries.values()}
        # Each half's result is added to x by the next one's norm, which reads x anyway.
        update = None
        for layer, attend in zip(self.layers, attends, strict=True):
            normed = add_and_norm(x, update, layer.attention.norm)
            update = self.ranks.all_reduce(layer.attention(normed, angles[layer.rotary], attend))
            normed = add_and_norm(x, update, layer.mlp.norm)
            update = self.ranks.all_reduce(layer.mlp(normed))
        assert update is not None
        return add_and_norm(x[wanted_rows], update[wanted_rows], self.final_norm)

    def _load_layer(self, layer: LayerSpec, loader: Loader, name: str) -> DecoderLayer:
        attention = SelfAttention(layer.attention, self.spec, loader, name)
        rotary = self._rotaries[layer.attention.rotary, layer.attention.head_dim]
        if isinstance(layer.mlp, DenseMlpSpec):
            return DecoderLayer(attention, DenseMlp(layer.mlp, self.spec, loader, name), rotary)
        return DecoderLayer(attention, ExpertMlp(layer.mlp, self.spec, loader, name), rotary)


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
        return self._ranks.all_reduce(found.masked_fill_((rows != own_rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the whole vocabulary's logits on every rank, so all sample the same tokens."""
        if self._ranks.count == 1:
            logits = self._head(hidden)
            if self._stored < self._share.whole:  # a draft never proposes a token that it lacks
                logits[:, self._stored :] = -math.inf
            return logits
        return self._ranks.all_gather(self._head(hidden))[:, : self._share.whole].contiguous()
