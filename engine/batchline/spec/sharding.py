"""One rank's share of a model under tensor parallelism."""

import math
from dataclasses import replace

from batchline.checks import SettingError
from batchline.spec.layers import AttentionSpec, DenseMlpSpec, ExpertMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec


def shard(spec: ModelSpec, ranks: int) -> ModelSpec:
    """Heads, MLP widths and the vocabulary are divided. The hidden size is not."""
    layers = tuple(
        LayerSpec(_shard_attention(layer.attention, ranks), _shard_mlp(layer.mlp, ranks))
        for layer in spec.layers
    )
    return replace(spec, layers=layers, vocab=math.ceil(spec.vocab / ranks))


def _shard_attention(attention: AttentionSpec, ranks: int) -> AttentionSpec:
    """Where ranks outnumber the KV heads, several hold a copy of each."""
    heads = attention.heads
    kv_heads = attention.kv_heads
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise SettingError(f"tensor_parallel={ranks} does not divide {heads}:{kv_heads} heads")
    return replace(attention, heads=heads // ranks, kv_heads=max(1, kv_heads // ranks))


def _shard_mlp(mlp: DenseMlpSpec | ExpertMlpSpec, ranks: int) -> DenseMlpSpec | ExpertMlpSpec:
    if isinstance(mlp, ExpertMlpSpec):
        return replace(mlp, expert=_shard_dense(mlp.expert, ranks))
    return _shard_dense(mlp, ranks)


def _shard_dense(mlp: DenseMlpSpec, ranks: int) -> DenseMlpSpec:
    return replace(mlp, intermediate=math.ceil(mlp.intermediate / ranks))
