"""The two halves of a decoder layer, each built from its spec.

Both take a normed input, and give this rank's term of a sum.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchline.model.loader import Loader
from batchline.model.rotary import Angles
from batchline.spec.layers import AttentionSpec, DenseMlpSpec
from batchline.spec.model import ModelSpec
from batchline_kernels.layer_reference import Rotation

# From the fused projection, (tokens, heads + 2 * KV heads, head size), to the attended values. It
# owns the cache, and so also rotates: a backend may do that as it writes.
Attend = Callable[[Tensor, Rotation], Tensor]


class SelfAttention:
    def __init__(self, spec: AttentionSpec, model: ModelSpec, loader: Loader, layer: str) -> None:
        heads = loader.share(spec.heads)
        kv_heads = loader.share_of_kv_heads(spec.kv_heads)
        self.spec = replace(spec, heads=heads.size, kv_heads=kv_heads.size)  # this rank's
        self._eps = model.norm_eps
        prefix = f"{layer}.self_attn"
        self.norm = loader.tensor(f"{layer}.input_layernorm.weight", model.hidden)
        self.qkv = loader.linear(
            {
                f"{prefix}.q_proj": heads.times(spec.head_dim),
                f"{prefix}.k_proj": kv_heads.times(spec.head_dim),
                f"{prefix}.v_proj": kv_heads.times(spec.head_dim),
            },
            inputs=model.hidden,
            bias=spec.qkv_bias,
        )
        self.output = loader.partial_linear(
            f"{prefix}.o_proj",
            outputs=model.hidden,
            inputs=heads.times(spec.head_dim),
            bias=spec.output_bias,
        )
        self.qk_norm: Tensor | None = None  # (heads + KV heads, head size)
        if spec.qk_norm:
            q_norm = loader.tensor(f"{prefix}.q_norm.weight", spec.head_dim)
            k_norm = loader.tensor(f"{prefix}.k_norm.weight", spec.head_dim)
            self.qk_norm = torch.cat(
                [q_norm.expand(heads.size, -1), k_norm.expand(kv_heads.size, -1)]
            )
        self.sinks = loader.tensor(f"{prefix}.sinks", heads) if spec.sinks else None

    def __call__(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.spec.head_dim)
        rotation = Rotation(angles.cos, angles.sin, norm_weight=self.qk_norm, eps=self._eps)
        return self.output(attend(qkv, rotation).flatten(1))


class GatedMlp:
    def __init__(self, spec: DenseMlpSpec, model: ModelSpec, loader: Loader, layer: str) -> None:
        self._gate = loader.gate(spec.activation)
        self.norm = loader.tensor(f"{layer}.post_attention_layernorm.weight", model.hidden)
        width = loader.share(spec.intermediate)
        self.width = width.size
        self.gate_up = loader.linear(
            {f"{layer}.mlp.gate_proj": width, f"{layer}.mlp.up_proj": width},
            inputs=model.hidden,
            bias=spec.bias,
        )
        self.down = loader.partial_linear(
            f"{layer}.mlp.down_proj",
            outputs=model.hidden,
            inputs=width,
            bias=spec.bias,
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(x)))


class DenseMlp(GatedMlp):
    """The usual one, gated by SiLU, which a backend may run as one fused operation."""
