"""A model as a list of layer specs, and one rank's share of it under tensor parallelism."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from batchline.checks import SettingError
from batchline.spec.layers import (
    AttentionSpec,
    DenseMlpSpec,
    ExpertMlpSpec,
    LatentAttentionSpec,
    LayerSpec,
)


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
    norm_offset: float = 0.0  # added to the stored weight of every norm
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    quantisation: Literal["fp8", "mxfp4"] | None = None  # of the checkpoint
    scale_block: tuple[int, int] | None = None  # rows and columns that share an FP8 scale
    ranks: int = 1  # above 1, this spec is one rank's share
    runtime_lacks: str | None = None  # set for a model that can be priced, but not run
    stored_vocab: int | None = None  # a draft's own count of rows, where `vocab` is its target's
    source: Source | None = field(default=None, compare=False, repr=False)  # if weights are read

    @property
    def layer_parameters(self) -> int:
        """Count the parameters of the layers' matrices. Norms and biases are negligible."""
        return sum(
            layer.attention.parameters(self.hidden) + layer.mlp.parameters(self.hidden)
            for layer in self.layers
        )

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_head else 2)

    @property
    def latent_attention(self) -> LatentAttentionSpec | None:
        """Return the layers' attention if it is latent. No model has both kinds."""
        attention = self.layers[0].attention
        return attention if isinstance(attention, LatentAttentionSpec) else None

    def kv_bytes_per_token(self, element_bytes: int) -> int:
        return sum(layer.attention.cache.bytes_per_token(element_bytes) for layer in self.layers)

    def usable_context(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise SettingError(
                f"max_model_len={max_model_len} exceeds the model's context of {self.context}"
            )
        return max_model_len or self.context


class Share(NamedTuple):
    """The part of one dimension of a weight that a rank holds."""

    whole: int
    start: int
    size: int  # a share of the vocabulary may reach past the whole, and is padded

    @property
    def indices(self) -> slice:
        return slice(min(self.start, self.whole), min(self.start + self.size, self.whole))

    def times(self, unit: int) -> "Share":
        return Share(self.whole * unit, self.start * unit, self.size * unit)


def share_of(count: int, rank: int, ranks: int) -> Share:
    size = math.ceil(count / ranks)
    return Share(whole=count, start=rank * size, size=size)


def share_of_kv_heads(count: int, rank: int, ranks: int) -> Share:
    """Return a rank's KV heads. Where ranks outnumber them, neighbours hold copies of one."""
    return Share(whole=count, start=rank * count // ranks, size=math.ceil(count / ranks))


def shard(spec: ModelSpec, ranks: int) -> ModelSpec:
    """Return one rank's spec, with the heads, the MLP widths and the vocabulary divided."""
    layers = tuple(
        replace(
            layer,
            attention=_shard_attention(layer.attention, ranks),
            mlp=_shard_mlp(layer.mlp, ranks),
        )
        for layer in spec.layers
    )
    return replace(spec, layers=layers, vocab=share_of(spec.vocab, 0, ranks).size, ranks=ranks)


def require_even_shards(spec: ModelSpec, ranks: int) -> None:
    """Refuse uneven shares, which the runtime cannot run and the simulator can only price."""
    shard(spec, ranks)
    for layer in spec.layers:
        mlp = layer.mlp
        for dense in (mlp.expert, mlp.shared) if isinstance(mlp, ExpertMlpSpec) else (mlp,):
            if dense and dense.intermediate % ranks:
                raise SettingError(
                    f"tensor_parallel={ranks} does not divide the MLP's width of "
                    f"{dense.intermediate}"
                )


def _shard_attention(attention: AttentionSpec, ranks: int) -> AttentionSpec:
    heads = attention.heads
    kv_heads = attention.kv_heads
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise SettingError(f"tensor_parallel={ranks} does not divide {heads}:{kv_heads} heads")
    return replace(
        attention,
        heads=share_of(heads, 0, ranks).size,
        kv_heads=share_of_kv_heads(kv_heads, 0, ranks).size,
    )


def _shard_mlp(mlp: DenseMlpSpec | ExpertMlpSpec, ranks: int) -> DenseMlpSpec | ExpertMlpSpec:
    def share(dense: DenseMlpSpec) -> DenseMlpSpec:
        return replace(dense, intermediate=share_of(dense.intermediate, 0, ranks).size)

    if isinstance(mlp, DenseMlpSpec):
        return share(mlp)
    return replace(mlp, expert=share(mlp.expert), shared=mlp.shared and share(mlp.shared))
