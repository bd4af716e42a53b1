"""The parts of a dense decoder layer, each built from its spec: rotary angles, attention and MLP.

Attention and the MLP take a normed input, and return this rank's term of an all-reduce.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.loader import Loader
from batchline.spec.layers import AttentionSpec, DenseMlpSpec, RotarySpec
from batchline.spec.model import ModelSpec, share_of_kv_heads
from batchline_kernels.layer_reference import Rotation

# From the fused projection, (tokens, Q, K and V heads, head size), to the attended values. It
# owns the cache, and so also rotates: a backend may do that as it writes.
Attend = Callable[[Tensor, Rotation], Tensor]


class Angles(NamedTuple):
    cos: Tensor  # (tokens, 1, head size)
    sin: Tensor  # the same, with its first half negated


class Rotary:
    def __init__(self, spec: RotarySpec, head_dim: int, device: torch.device) -> None:
        exponent = torch.arange(0, head_dim, 2).float() / head_dim
        frequency = 1.0 / spec.theta**exponent
        if spec.kind == "linear":
            frequency = frequency / spec.factor
        elif spec.kind == "llama3":
            # Slow rotations are stretched by `factor`, fast ones kept, and those between blended.
            turns = spec.original_context * frequency / (2 * math.pi)
            blend = spec.high_turns - spec.low_turns or 1e-9
            kept = ((turns - spec.low_turns) / blend).clamp(0, 1)
            frequency = kept * frequency + (1 - kept) * frequency / spec.factor
        elif spec.kind == "yarn":
            kept = _kept_by_yarn(spec, head_dim)
            frequency = kept * frequency + (1 - kept) * frequency / spec.factor
        frequency[int(spec.turning * head_dim // 2) :] = 0
        self._frequency: Tensor = frequency.to(device)
        self._amplitude = spec.amplitude

    def angles(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        angle = positions[:, None, None] * self._frequency
        cos = angle.cos()
        sin = angle.sin()
        if self._amplitude != 1:
            cos *= self._amplitude
            sin *= self._amplitude
        return Angles(
            cos=torch.cat([cos, cos], -1).to(dtype),
            sin=torch.cat([-sin, sin], -1).to(dtype),
        )


def _kept_by_yarn(spec: RotarySpec, head_dim: int) -> Tensor:
    """Return the share of each frequency that YaRN keeps, which is linear in the pair's index."""

    def pair_that_turns(turns: float) -> float:
        frequency = 2 * math.pi * turns / spec.original_context
        return -math.log(frequency, spec.theta) * head_dim / 2

    first = pair_that_turns(spec.high_turns)
    last = pair_that_turns(spec.low_turns)
    if spec.whole_pairs:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    stretched = (torch.arange(head_dim // 2) - first) / (last - first or 1e-3)
    return 1 - stretched.clamp(0, 1)


class SelfAttention:
    def __init__(self, spec: AttentionSpec, model: ModelSpec, loader: Loader, layer: str) -> None:
        heads = loader.share(spec.heads)
        kv_heads = share_of_kv_heads(spec.kv_heads, loader.ranks.rank, loader.ranks.count)
        self.spec = replace(spec, heads=heads.size, kv_heads=kv_heads.size)  # this rank's
        self._eps = model.norm_eps
        prefix = f"{layer}.self_attn"
        self.norm = loader.norm(f"{layer}.input_layernorm", model)
        outputs = {
            f"{prefix}.q_proj": heads.times(spec.head_dim),
            f"{prefix}.k_proj": kv_heads.times(spec.head_dim),
        }
        if not spec.keys_as_values:
            outputs[f"{prefix}.v_proj"] = kv_heads.times(spec.head_dim)
        q, k, *v = loader.projections(outputs, model.hidden, spec.qkv_bias)
        # The queries' last weights take in the layer's own scale, so that no kernel needs it.
        gain = spec.scale * spec.head_dim**0.5 if spec.scale else None
        if gain and not spec.qk_norm:
            q = q.map(lambda rows: rows * gain)
        self.qkv = loader.fuse(q, k, *v or [k])
        self.output = loader.partial_linear(
            f"{prefix}.o_proj",
            outputs=model.hidden,
            inputs=heads.times(spec.head_dim),
            bias=spec.output_bias,
        )
        self.qk_norm: Tensor | None = None  # (heads + KV heads, head size)
        if spec.qk_norm:
            q_norm = loader.norm(f"{prefix}.q_norm", model, spec.head_dim)
            k_norm = loader.norm(f"{prefix}.k_norm", model, spec.head_dim)
            if gain:
                q_norm = q_norm.float() * gain
            self.qk_norm = torch.cat(
                [q_norm.expand(heads.size, -1), k_norm.expand(kv_heads.size, -1)]
            )
        self.sinks = loader.tensor(f"{prefix}.sinks", heads) if spec.sinks else None

    def __call__(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        return self.output(self.between_projections(self.qkv(x), angles, attend))

    def between_projections(self, qkv: Tensor, angles: Angles, attend: Attend) -> Tensor:
        heads = qkv.view(len(qkv), -1, self.spec.head_dim)
        rotation = Rotation(
            angles.cos,
            angles.sin,
            norm_weight=self.qk_norm,
            eps=self._eps,
            norm_values=self.spec.v_norm,
        )
        return attend(heads, rotation).flatten(1)


class DenseMlp:
    is_summed = False  # whether its result has been all-reduced already

    def __init__(
        self, spec: DenseMlpSpec, model: ModelSpec, loader: Loader, block: str, norm: Tensor
    ) -> None:
        self.norm = norm
        self.activation = spec.activation
        self._gate = loader.gate(spec.activation)
        width = loader.share(spec.intermediate)
        self.width = width.size
        self.gate_up = loader.linear(
            {f"{block}.gate_proj": width, f"{block}.up_proj": width},
            inputs=model.hidden,
            bias=spec.bias,
        )
        self.down = loader.partial_linear(
            f"{block}.down_proj",
            outputs=model.hidden,
            inputs=width,
            bias=spec.bias,
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(x)))
