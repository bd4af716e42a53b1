"""The Llama-family forward pass over one flat stream of tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.model.operations import Linear
from batchline.model.rotary import Rotary
from batchline.model.weights import Weights
from batchline.runtime.backends import Backend
from batchline.runtime.batch import Batch
from batchline.runtime.kv_cache import LayerCache
from batchline.spec.shape import ModelShape


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # (heads + KV heads, head size)
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self, shape: ModelShape, weights: Weights, backend: Backend, cache: list[LayerCache]
    ) -> None:
        self.shape, self.backend, self.cache = shape, backend, cache
        self.rotary = Rotary(shape, backend.device)
        self.layers = [
            self._load_layer(weights, f"model.layers.{index}") for index in range(shape.layers)
        ]
        self.final_norm = self._take(weights, "model.norm.weight", shape.hidden)
        self.embedding = self._take(weights, "model.embed_tokens.weight", shape.vocab, shape.hidden)
        if shape.tied_head and not weights.has("lm_head.weight"):
            self.head = backend.layers.linear(self.embedding, None)
        else:
            self.head = self._fuse(weights, {"lm_head": shape.vocab}, shape.hidden, bias=False)
        weights.check_all_taken()

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of each row that samples."""
        shape, ops, eps = self.shape, self.backend.layers, self.shape.norm_eps
        rotated = shape.heads + shape.kv_heads
        ops.begin_step()
        x = F.embedding(batch.tokens, self.embedding)  # (tokens, hidden)
        cos, sin = self.rotary.angles(batch.positions, x.dtype)
        for layer, cache in zip(self.layers, self.cache, strict=True):
            qkv = layer.qkv(ops.norm(x, layer.attention_norm, eps)).view(
                x.shape[0], -1, shape.head_dim
            )
            if layer.qk_norm is not None:
                qkv[:, :rotated] = (
                    F.rms_norm(qkv[:, :rotated], [shape.head_dim], eps=eps) * layer.qk_norm
                )
            qk = ops.rotate(qkv, rotated, cos, sin)
            q, k, v = qk[:, : shape.heads], qk[:, shape.heads :], qkv[:, rotated:]
            x += layer.output(self.backend.attention(q, k, v, cache, batch).flatten(1))
            x += layer.down(ops.gate(layer.gate_up(ops.norm(x, layer.mlp_norm, eps))))
        return ops.norm(x[batch.sample_rows], self.final_norm, eps)

    def _take(self, weights: Weights, name: str, *size: int) -> Tensor:
        return weights.take(name, *size).to(self.backend.device, self.backend.dtype)

    def _fuse(self, weights: Weights, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """One matrix from projections that share their input."""
        weight = torch.cat(
            [self._take(weights, f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        )
        biases = [
            self._take(weights, f"{name}.bias", rows) for name, rows in outputs.items() if bias
        ]
        return self.backend.layers.linear(weight, torch.cat(biases) if bias else None)

    def _load_layer(self, weights: Weights, prefix: str) -> Layer:
        shape, attention, mlp = self.shape, f"{prefix}.self_attn", f"{prefix}.mlp"
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        qk_norm = None
        if shape.qk_norm:
            norms = {
                x: self._take(weights, f"{attention}.{x}_norm.weight", shape.head_dim) for x in "qk"
            }
            qk_norm = torch.cat([norm.expand(heads[x], -1) for x, norm in norms.items()])
        qkv = {f"{attention}.{x}_proj": count * shape.head_dim for x, count in heads.items()}
        gate_up = dict.fromkeys((f"{mlp}.gate_proj", f"{mlp}.up_proj"), shape.intermediate)
        return Layer(
            self._take(weights, f"{prefix}.input_layernorm.weight", shape.hidden),
            self._fuse(weights, qkv, shape.hidden, shape.qkv_bias),
            qk_norm,
            self._fuse(
                weights,
                {f"{attention}.o_proj": shape.hidden},
                shape.heads * shape.head_dim,
                shape.output_bias,
            ),
            self._take(weights, f"{prefix}.post_attention_layernorm.weight", shape.hidden),
            self._fuse(weights, gate_up, shape.hidden, shape.mlp_bias),
            self._fuse(
                weights, {f"{mlp}.down_proj": shape.hidden}, shape.intermediate, shape.mlp_bias
            ),
        )
