"""The CPU backend's forward pass: `Decoder.forward`, with one call into the kernels for all layers.

In float32 the two give the same bits, but for the norm of values and the experts that are recorded
here, where the other uses PyTorch. In 16 bits this one rounds less, as its activations and its
result are float32.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batchline.model.decoder import Decoder, DecoderLayer
from batchline.model.experts import ExpertMlp, NormedBranches, SigmoidRouter
from batchline.model.latent import NORM_EPS, LatentAttention
from batchline.model.layers import Angles, DenseMlp, SelfAttention
from batchline.model.loader import TANH_GELUS
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.batch import Batch
from batchline.runtime.paged_latent import PagedLatentLayer
from batchline.spec.layers import ExpertMlpSpec, LatentAttentionSpec, LayerSpec
from batchline_kernels import cpu
from batchline_kernels.cascade import Cascade
from batchline_kernels.cpu.api import HEAD_MULTIPLE, covers_cache
from batchline_kernels.cpu.attention_plan import Chunk, Heads, list_chunks
from batchline_kernels.cpu.cascade import Prefixes
from batchline_kernels.cpu.decoder_pass import Branches, CachedAttention, DecoderPass, Layer, Pages
from batchline_kernels.cpu.experts import BranchNorms, RoutedMlp, Routing
from batchline_kernels.cpu.kernel import ABSENT_INDICES
from batchline_kernels.cpu.latent import Absorption
from batchline_kernels.cpu.linear import PackedGroups, PerHeadLinear
from batchline_kernels.cpu.recording import GatedMlp

FUSED_ACTIVATIONS = ("silu", *TANH_GELUS)
CachedLayer = PagedLayer | PagedLatentLayer


class PlainHalves:
    """Runs a layer's attention or MLP as `Decoder.forward` does, in the model's dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.step: tuple[Batch, Mapping[Hashable, Angles]] | None = None

    def attention(self, layer: DecoderLayer, cached: CachedLayer, qkv: Tensor) -> Tensor:
        assert self.step is not None
        batch, angles = self.step
        attend: Callable[..., Tensor] = partial(cached.forward, batch)
        qkv = qkv.to(self._dtype)
        return layer.attention.between_projections(qkv, angles[layer.rotary], attend)

    def mlp(self, layer: DecoderLayer, x: Tensor) -> Tensor:
        return layer.mlp(x.to(self._dtype))


class CpuForward:
    """Records the decoder once and replays it. What has no kernel is called back."""

    def __init__(self, decoder: Decoder, layers: Sequence[CachedLayer], dtype: torch.dtype) -> None:
        self._decoder = decoder
        self._layers = list(zip(decoder.spec.layers, decoder.layers, layers, strict=True))
        self._rotaries = {layer.rotary for layer in decoder.layers}
        self._plain = PlainHalves(dtype)
        # By whether the step has a cascade, and whether it expands latents.
        self._passes: dict[tuple[bool, bool], DecoderPass] = {}

    def __call__(self, batch: Batch) -> Tensor:
        layer_groups = (batch, *batch.later_layer_groups)
        pages = [_pages(each) for each in layer_groups]
        pages += [_cascade_pages(each, each.cascade) for each in layer_groups if each.cascade]
        expands = batch.prompts is not None and bool(self._decoder.spec.latent_attention)
        kind = (batch.cascade is not None, expands)
        if kind not in self._passes:
            self._passes[kind] = self._record(batch)
        angles: Mapping[Hashable, Angles] = {
            rotary: rotary.angles(batch.positions, torch.float32) for rotary in self._rotaries
        }
        self._plain.step = (batch, angles)
        hidden = self._passes[kind](
            x=self._decoder.vocabulary.embed(batch.tokens).float(),
            angles=angles,
            pages=pages,
        )
        self._plain.step = None
        return hidden.index_select(0, batch.sample_rows)

    def _record(self, batch: Batch) -> DecoderPass:
        ranks = self._decoder.ranks
        return DecoderPass(
            layers=[self._layer(*each, batch) for each in self._layers],
            final_norm=self._decoder.final_norm,
            eps=self._decoder.spec.norm_eps,
            sum_over_ranks=ranks.all_reduce if ranks.count > 1 else None,
        )

    def _layer(
        self, layer_spec: LayerSpec, layer: DecoderLayer, cached: CachedLayer, batch: Batch
    ) -> Layer:
        spec = layer.attention.spec
        if isinstance(spec, LatentAttentionSpec):
            qkv_width = (spec.q_rank or spec.heads * spec.head_dim) + spec.entry_dim
            attended_width = spec.heads * spec.value_dim
        else:
            qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
            attended_width = spec.heads * spec.head_dim
        return Layer(
            attention_norm=layer.attention.norm,
            qkv=layer.attention.qkv,
            qkv_width=qkv_width,
            attention=_attention(layer, cached, batch)
            or partial(self._plain.attention, layer, cached),
            attended_width=attended_width,
            output=layer.attention.output,
            attention_post_norm=layer.attention_post_norm,
            mlp_norm=layer.mlp.norm,
            mlp=_mlp(layer_spec, layer) or partial(self._plain.mlp, layer),
            is_mlp_summed=layer.mlp.is_summed,
            mlp_post_norm=layer.mlp_post_norm,
            scalar=layer.scalar,
        )


def _attention(layer: DecoderLayer, cached: CachedLayer, batch: Batch) -> CachedAttention | None:
    """Return a layer's attention in the form that is recorded, if kernels cover it in this step."""
    if cached.backend.kernels is not cpu:
        return None
    if isinstance(cached, PagedLatentLayer):
        return None if batch.prompts else _absorbed_attention(layer, cached)
    if cached.selector or not covers_cache(cached.cache.k):
        return None
    attention = layer.attention
    assert isinstance(attention, SelfAttention)
    spec = attention.spec
    cascade = batch.cascade_for(spec.window) is not None
    layer_groups = 1 + len(batch.later_layer_groups)
    return CachedAttention(
        heads=Heads(spec.heads, spec.kv_heads, dim=spec.head_dim, value_dim=spec.head_dim),
        scale=spec.head_dim**-0.5,  # the layer's weights have taken in any other
        window=spec.window,
        qk_norm=attention.qk_norm,
        v_norm=spec.v_norm,
        sinks=attention.sinks,
        angles=layer.rotary,
        pages=layer_groups + cached.layer_group if cascade else cached.layer_group,
        cascade=cascade,
        **cached.cache._asdict(),
    )


def _absorbed_attention(layer: DecoderLayer, cached: PagedLatentLayer) -> CachedAttention | None:
    attention = layer.attention
    assert isinstance(attention, LatentAttention)
    spec = attention.spec
    k = cached.cache.kv[:, :, None]
    v = k[..., : spec.kv_rank]
    into_queries = attention.expansion.into_queries
    into_values = attention.expansion.into_values
    if not (
        covers_cache(k)
        and spec.kv_rank % HEAD_MULTIPLE == 0
        and isinstance(into_queries, PerHeadLinear)
        and isinstance(into_values, PerHeadLinear)
    ):
        return None
    return CachedAttention(
        heads=Heads(spec.heads, kv=1, dim=spec.entry_dim, value_dim=spec.kv_rank),
        scale=spec.scale or spec.head_dim**-0.5,
        k=k,
        v=v,
        k_scale=cached.cache.scale,
        v_scale=cached.cache.scale,
        angles=layer.rotary,
        pages=cached.layer_group,
        absorption=Absorption(
            q_norm=attention.q_norm if attention.q_up else None,
            q_up=attention.q_up,
            latent_norm=attention.latent_norm,
            eps=NORM_EPS,
            into_queries=into_queries.packed,
            into_values=into_values.packed,
        ),
    )


def _mlp(spec: LayerSpec, layer: DecoderLayer) -> GatedMlp | RoutedMlp | Branches | None:
    """Return a layer's MLP in the form that is recorded, if kernels cover it."""
    mlp = layer.mlp
    if isinstance(mlp, DenseMlp):
        return _gated_mlp(mlp) if mlp.activation in FUSED_ACTIVATIONS else None
    assert isinstance(spec.mlp, ExpertMlpSpec)
    routed = _routed_mlp(spec.mlp, mlp)
    if routed is None or isinstance(mlp, ExpertMlp):
        return routed
    norms = BranchNorms(
        router=mlp.router_gain,
        shared=mlp.shared.norm,
        routed=mlp.routed_norm,
        after_shared=mlp.shared_post_norm,
        after_routed=mlp.routed_post_norm,
    )
    return Branches(routed, norms)


def _gated_mlp(mlp: DenseMlp) -> GatedMlp:
    return GatedMlp(mlp.gate_up, mlp.down, mlp.width, is_gelu=mlp.activation != "silu")


def _routed_mlp(spec: ExpertMlpSpec, mlp: ExpertMlp | NormedBranches) -> RoutedMlp | None:
    gate_up = mlp.routed.gate_up
    down = mlp.routed.down
    activations = {each.activation for each in (spec.expert, spec.shared) if each}
    if spec.clamped_gate or not activations.issubset(FUSED_ACTIVATIONS):
        return None
    if not (isinstance(gate_up, PackedGroups) and isinstance(down, PackedGroups)):
        return None
    if isinstance(mlp, NormedBranches):
        routing = Routing(spec.active, spec.normalise, scales=mlp.expert_scales)
    elif isinstance(mlp.route, SigmoidRouter) and spec.sigmoid:
        groups, active_groups, scale = spec.sigmoid
        scales = torch.full_like(mlp.route.bias, scale)
        routing = Routing(
            spec.active, spec.normalise, scales, mlp.route.bias, groups, active_groups
        )
    else:
        return None
    return RoutedMlp(
        router=mlp.route.logits,
        routing=routing,
        gate_up=gate_up,
        down=down,
        is_gelu=spec.expert.activation != "silu",
        shared=_gated_mlp(mlp.shared) if mlp.shared else None,
    )


def _pages(batch: Batch) -> Pages:
    """Return every group as chunks over one table, so a whole prompt too is read from the cache."""
    groups = [group for group in (batch.decodes, batch.prompts, batch.chunks) if group]
    chunks: list[Chunk] = []
    parents = ABSENT_INDICES
    table_start = 0
    for group in groups:
        seqs, width = group.block_table.shape
        first_row = group.rows.start
        if group.parents is not None:  # only the last group has them
            parents = torch.nn.functional.pad(group.parents, (first_row, 0))
        chunks += list_chunks(
            offsets=[first_row + offset for offset in group.cu_seqlens_q.tolist()],
            kv_lens=group.kv_lens.tolist(),
            table_starts=range(table_start, table_start + seqs * width, width),
            parents=None if group.parents is None else parents.tolist(),
        )
        table_start += seqs * width
    return Pages(batch.slots, _joined([group.block_table for group in groups]), parents, chunks)


def _cascade_pages(batch: Batch, cascade: Cascade) -> Pages:
    """Return pages in which the decodes have only their tails, and the prefixes end the table."""
    assert batch.decodes is not None
    tails = batch.decodes._replace(block_table=cascade.tail_table, kv_lens=cascade.tail_lens)
    pages = _pages(replace(batch, decodes=tails))
    table = _joined([pages.table, cascade.prefix_table])
    chunks = list_chunks(
        offsets=cascade.offsets.tolist(),
        kv_lens=cascade.prefix_lens.tolist(),
        table_starts=range(pages.table.numel(), len(table), cascade.prefix_table.shape[1]),
    )
    return pages._replace(table=table, prefixes=Prefixes(cascade.members, chunks))


def _joined(tables: Sequence[Tensor]) -> Tensor:
    if len(tables) == 1:
        return tables[0].contiguous()
    return torch.cat([table.flatten() for table in tables])
