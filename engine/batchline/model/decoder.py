"""The forward pass over one flat stream of tokens. It knows nothing of requests or blocks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.model.experts import ExpertMlp, NormedBranches
from batchline.model.latent import LatentAttention
from batchline.model.layers import DenseMlp, Rotary, SelfAttention
from batchline.model.loader import Loader
from batchline.spec.layers import DenseMlpSpec, LatentAttentionSpec, LayerSpec
from batchline.spec.model import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class DecoderLayer(NamedTuple):
    attention: SelfAttention | LatentAttention
    mlp: DenseMlp | ExpertMlp | NormedBranches
    rotary: Rotary
    attention_post_norm: Tensor | None = None
    mlp_post_norm: Tensor | None = None
    scalar: float = 1.0  # of the residual, once it has the layer's results


class Decoder:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self.spec = spec
        self._operations = loader.operations
        self.ranks = loader.ranks
        # Layers that rotate alike share one Rotary, so a step computes its angles once.
        kinds = {(layer.attention.rotary, layer.attention.rotary_dim) for layer in spec.layers}
        self._rotaries = {kind: Rotary(*kind, loader.device) for kind in kinds}
        self.layers = [
            self._load_layer(layer, loader, f"model.layers.{index}")
            for index, layer in enumerate(spec.layers)
        ]
        self.final_norm = loader.norm("model.norm", spec)
        self.vocabulary = Vocabulary(spec, loader)
        self.head = self.vocabulary.logits
        loader.weights.check_all_taken()

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Sequence[Callable[..., Tensor]],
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
            if layer.attention_post_norm is not None:
                update = add_and_norm(update, None, layer.attention_post_norm)
            update = layer.mlp(add_and_norm(x, update, layer.mlp.norm))
            if not layer.mlp.is_summed:
                update = self.ranks.all_reduce(update)
            if layer.mlp_post_norm is not None:
                update = add_and_norm(update, None, layer.mlp_post_norm)
            if layer.scalar != 1:
                x *= layer.scalar
                update *= layer.scalar
        assert update is not None
        return add_and_norm(x[wanted_rows], update[wanted_rows], self.final_norm)

    def _load_layer(self, layer: LayerSpec, loader: Loader, name: str) -> DecoderLayer:
        model = self.spec
        attention: SelfAttention | LatentAttention
        if isinstance(layer.attention, LatentAttentionSpec):
            attention = LatentAttention(layer.attention, model, loader, name)
        else:
            attention = SelfAttention(layer.attention, model, loader, name)

        # One name means the norm before the MLP or, in a layer with four, that after attention.
        norm = loader.norm(f"{name}.post_attention_layernorm", model)
        attention_post_norm = mlp_post_norm = None
        if layer.post_norms:
            attention_post_norm = norm
            norm = loader.norm(f"{name}.pre_feedforward_layernorm", model)
            mlp_post_norm = loader.norm(f"{name}.post_feedforward_layernorm", model)

        mlp: DenseMlp | ExpertMlp | NormedBranches
        if isinstance(layer.mlp, DenseMlpSpec):
            mlp = DenseMlp(layer.mlp, model, loader, f"{name}.mlp", norm)
        elif layer.mlp.normed_branches:
            mlp = NormedBranches(layer.mlp, model, loader, name, norm)
        else:
            mlp = ExpertMlp(layer.mlp, model, loader, f"{name}.mlp", norm)
        return DecoderLayer(
            attention=attention,
            mlp=mlp,
            rotary=self._rotaries[layer.attention.rotary, layer.attention.rotary_dim],
            attention_post_norm=attention_post_norm,
            mlp_post_norm=mlp_post_norm,
            scalar=loader.tensor(f"{name}.layer_scalar", 1).item() if layer.output_scalar else 1.0,
        )


class Vocabulary:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self._ranks = loader.ranks
        self._share = loader.share(spec.vocab)
        self._stored = spec.stored_vocab or spec.vocab
        self._softcap = spec.logit_softcap
        # Rounded to the model's dtype, as it was in training.
        self._scale = torch.tensor(spec.embedding_scale, dtype=loader.dtype).item()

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
        x = self._look_up(tokens)
        return x if self._scale == 1 else x.mul_(self._scale)

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self._ranks.count == 1:
            return F.embedding(tokens, self._embedding)
        rows = tokens - self._share.start
        own_rows = rows.clamp(0, self._share.size - 1)
        found = F.embedding(own_rows, self._embedding)
        return self._ranks.all_reduce(found.masked_fill_((rows != own_rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the whole vocabulary's logits on every rank, so all sample the same tokens."""
        logits = self._head(hidden)
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        if self._ranks.count == 1:
            if self._stored < self._share.whole:  # a draft never proposes a token that it lacks
                logits[:, self._stored :] = -math.inf
            return logits
        return self._ranks.all_gather(logits)[:, : self._share.whole].contiguous()
