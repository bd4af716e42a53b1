"""A model is a list of layer specs between an embedding and a head."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from batchline.checks import SettingError
from batchline.spec.layers import LayerSpec


class Source(NamedTuple):
    """Where a spec was read, so that every rank takes the weights from the same place."""

    model: str
    commit: str | None  # None for a folder


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    hidden: int
    vocab: int
    context: int
    norm_eps: float
    tied_head: bool
    quantisation: Literal["fp8", "mxfp4"] | None = None  # of the checkpoint
    scale_block: tuple[int, int] | None = None  # rows and columns that share an FP8 scale
    ranks: int = 1  # above 1, this spec is one rank's share
    runtime_lacks: str | None = None  # set for a model that can be priced, but not run
    stored_vocab: int | None = None  # a draft's own count of rows, where `vocab` is its target's
    source: Source | None = field(default=None, compare=False, repr=False)  # if weights are read

    @property
    def layer_parameters(self) -> int:
        """Of the matrices alone: norms and biases are too small to count."""
        return sum(
            layer.attention.parameters(self.hidden) + layer.mlp.parameters(self.hidden)
            for layer in self.layers
        )

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_head else 2)

    def kv_bytes_per_token(self, element_bytes: int) -> int:
        return sum(layer.attention.kv_bytes_per_token(element_bytes) for layer in self.layers)

    def usable_context(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise SettingError(
                f"max_model_len={max_model_len} exceeds the model's context of {self.context}"
            )
        return max_model_len or self.context
