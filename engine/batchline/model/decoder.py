"""The forward pass over one flat stream of tokens. It knows nothing of requests or blocks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from batchline.model.experts import ExpertMlp
from batchline.model.layers import Attend, DenseMlp, GatedMlp, SelfAttention
from batchline.model.loader import Loader
from batchline.model.rotary import Rotary
from batchline.model.vocabulary import Vocabulary
from batchline.spec.layers import DenseMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec


class DecoderLayer(NamedTuple):
    attention: SelfAttention
    mlp: GatedMlp | ExpertMlp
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
        """The final hidden states of `wanted_rows`. `attends` has a function for each layer."""
        add_and_norm = partial(self._operations.add_and_norm, eps=self.spec.norm_eps)
        x = self.vocabulary.embed(tokens)  # (tokens, hidden)
        angles = {rotary: rotary.angles(positions, x.dtype) for rotary in self._rotaries.values()}
        # Each half's result is added to x by the next one's norm, which reads x anyway.
        update = None
        for layer, attend in zip(self.layers, attends, strict=True):
            normed = add_and_norm(x, update, layer.attention.norm)
            update = self.ranks.sum(layer.attention(normed, angles[layer.rotary], attend))
            normed = add_and_norm(x, update, layer.mlp.norm)
            update = self.ranks.sum(layer.mlp(normed))
        assert update is not None
        return add_and_norm(x[wanted_rows], update[wanted_rows], self.final_norm)

    def _load_layer(self, layer: LayerSpec, loader: Loader, name: str) -> DecoderLayer:
        attention = SelfAttention(layer.attention, self.spec, loader, name)
        rotary = self._rotaries[layer.attention.rotary, layer.attention.head_dim]
        if isinstance(layer.mlp, DenseMlpSpec):
            kind = DenseMlp if layer.mlp.activation == "silu" else GatedMlp
            return DecoderLayer(attention, kind(layer.mlp, self.spec, loader, name), rotary)
        return DecoderLayer(attention, ExpertMlp(layer.mlp, self.spec, loader, name), rotary)
