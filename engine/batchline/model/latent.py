"""Multi-head latent attention, up to its queries and cache entries, and from its result on."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchline.model.layers import Angles
from batchline.model.loader import Loader, Projection
from batchline.model.operations import Linear, Operations
from batchline.spec.layers import LatentAttentionSpec
from batchline.spec.model import ModelSpec
from batchline_kernels.layer_reference import Rotation

NORM_EPS = 1e-6  # of the two bottlenecks, whatever the model's own is

# From rotated queries, (tokens, heads, head size), and the tokens' cache entries, (tokens, entry
# size), to the attended values. It owns the cache.
AttendToLatents = Callable[[Tensor, Tensor], Tensor]


class Expansion:
    """The matrix from a latent to each head's key and value, and its two ways of being applied."""

    def __init__(self, spec: LatentAttentionSpec, weight: Tensor, operations: Operations) -> None:
        self._spec = spec
        by_head = weight.unflatten(0, (spec.heads, -1))
        self._expand = operations.linear(weight, None)
        self.into_queries = operations.per_head_linear(by_head[:, : spec.nope_dim].mT)
        self.into_values = operations.per_head_linear(by_head[:, spec.nope_dim :])

    def expand(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Return every head's keys and values for these cache entries."""
        spec = self._spec
        latents, rotated = entries.split([spec.kv_rank, spec.rope_dim], -1)
        expanded = self._expand(latents).unflatten(1, (spec.heads, -1))
        k, v = expanded.split([spec.nope_dim, spec.value_dim], -1)
        return torch.cat([k, rotated[:, None].expand(-1, spec.heads, -1)], -1), v

    def absorb(self, q: Tensor) -> Tensor:
        """Return queries that score a cache entry as `q` scores its expanded key."""
        plain, rotated = q.split([self._spec.nope_dim, self._spec.rope_dim], -1)
        return torch.cat([self.into_queries(plain), rotated], -1)

    def values(self, attended_latents: Tensor) -> Tensor:
        return self.into_values(attended_latents)


class LatentAttention:
    """A rank has a share of the heads. It computes the whole latent, which every head needs."""

    def __init__(
        self, spec: LatentAttentionSpec, model: ModelSpec, loader: Loader, layer: str
    ) -> None:
        heads = loader.share(spec.heads)
        self.spec = replace(spec, heads=heads.size)  # this rank's
        self._operations = operations = loader.operations
        prefix = f"{layer}.self_attn"
        self.norm = loader.norm(f"{layer}.input_layernorm", model)

        name = f"{prefix}.q_b_proj" if spec.q_rank else f"{prefix}.q_proj"
        outputs = {name: heads.times(spec.head_dim)}
        (queries,) = loader.projections(outputs, inputs=spec.q_rank or model.hidden)
        queries = self._in_halves(queries, spec.head_dim)
        self.q_up: Linear | None = None
        if spec.q_rank:
            self.q_up = loader.fuse(queries)
            self.q_norm = loader.norm(f"{prefix}.q_a_layernorm", model, spec.q_rank)
            outputs_down = {f"{prefix}.q_a_proj": spec.q_rank}
            (queries,) = loader.projections(outputs_down, model.hidden, spec.qkv_bias)
        outputs_down = {f"{prefix}.kv_a_proj_with_mqa": spec.entry_dim}
        (entries,) = loader.projections(outputs_down, model.hidden, spec.qkv_bias)
        self.qkv = loader.fuse(queries, self._in_halves(entries, spec.entry_dim))
        self.latent_norm = loader.norm(f"{prefix}.kv_a_layernorm", model, spec.kv_rank)

        expanded = heads.times(spec.nope_dim + spec.value_dim)
        weight = loader.tensor(f"{prefix}.kv_b_proj.weight", expanded, spec.kv_rank)
        self.expansion = Expansion(self.spec, weight, operations)
        self.output = loader.partial_linear(
            f"{prefix}.o_proj",
            outputs=model.hidden,
            inputs=heads.times(spec.value_dim),
            bias=spec.output_bias,
        )

    def __call__(self, x: Tensor, angles: Angles, attend: AttendToLatents) -> Tensor:
        return self.output(self.between_projections(self.qkv(x), angles, attend))

    def between_projections(self, qkv: Tensor, angles: Angles, attend: AttendToLatents) -> Tensor:
        spec = self.spec
        q, latents, k_rope = qkv.tensor_split([-spec.entry_dim, -spec.rope_dim], 1)
        if self.q_up:
            q = self.q_up(self._normed(q, self.q_norm))
        q = q.unflatten(1, (spec.heads, spec.head_dim))
        ropes = torch.cat([q[..., spec.nope_dim :], k_rope[:, None]], 1)
        ropes = self._operations.rotate(ropes, spec.heads + 1, Rotation(*angles))
        q[..., spec.nope_dim :] = ropes[:, :-1]
        entries = torch.cat([self._normed(latents, self.latent_norm), ropes[:, -1]], 1)
        return attend(q, entries).flatten(1)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._operations.add_and_norm(x.contiguous(), None, weight, NORM_EPS)

    def _in_halves(self, projection: Projection, width: int) -> Projection:
        """Reorder the rotated end of each `width` outputs from pairs into the kernels' two halves.

        Queries and keys are reordered alike, so no score changes.
        """
        if not self.spec.interleaved:
            return projection
        first = width - self.spec.rope_dim
        order = [*range(first), *range(first, width, 2), *range(first + 1, width, 2)]
        return projection.map(lambda rows: rows.unflatten(0, (-1, width))[:, order].flatten(0, 1))
