"""The CPU backend's forward pass: `Decoder.forward`, with one call into the kernels for all layers.

In float32 the two give the same bits, unless values are normed, which the other leaves to PyTorch.
In 16 bits this one rounds less, as its activations and its result are float32.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batchline.model.decoder import Decoder, DecoderLayer
from batchline.model.layers import Angles, DenseMlp, SelfAttention
from batchline.model.loader import TANH_GELUS
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.batch import Batch
from batchline.runtime.paged_latent import PagedLatentLayer
from batchline.spec.layers import LatentAttentionSpec
from batchline_kernels import cpu
from batchline_kernels.cascade import Cascade
from batchline_kernels.cpu.api import covers_cache
from batchline_kernels.cpu.attention_plan import Chunk, Heads, list_chunks
from batchline_kernels.cpu.cascade import Prefixes
from batchline_kernels.cpu.decoder_pass import (
    CachedAttention,
    DecoderPass,
    Function,
    GatedMlp,
    Layer,
    Pages,
)
from batchline_kernels.cpu.kernel import ABSENT_INDICES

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
        self._layers = list(zip(decoder.layers, layers, strict=True))
        self._rotaries = {layer.rotary for layer in decoder.layers}
        self._plain = PlainHalves(dtype)
        self._passes: dict[bool, DecoderPass] = {}  # by whether the step has a cascade

    def __call__(self, batch: Batch) -> Tensor:
        layer_groups = (batch, *batch.later_layer_groups)
        pages = [_pages(each) for each in layer_groups]
        pages += [_cascade_pages(each, each.cascade) for each in layer_groups if each.cascade]
        has_cascade = batch.cascade is not None
        if has_cascade not in self._passes:
            self._passes[has_cascade] = self._record(batch)
        angles: Mapping[Hashable, Angles] = {
            rotary: rotary.angles(batch.positions, torch.float32) for rotary in self._rotaries
        }
        self._plain.step = (batch, angles)
        hidden = self._passes[has_cascade](
            x=self._decoder.vocabulary.embed(batch.tokens).float(),
            angles=angles,
            pages=pages,
        )
        self._plain.step = None
        return hidden.index_select(0, batch.sample_rows)

    def _record(self, batch: Batch) -> DecoderPass:
        ranks = self._decoder.ranks
        return DecoderPass(
            layers=[self._layer(*pair, batch) for pair in self._layers],
            final_norm=self._decoder.final_norm,
            eps=self._decoder.spec.norm_eps,
            sum_over_ranks=ranks.all_reduce if ranks.count > 1 else None,
        )

    def _layer(self, layer: DecoderLayer, cached: CachedLayer, batch: Batch) -> Layer:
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
            attention=self._attention(layer, cached, batch),
            attended_width=attended_width,
            output=layer.attention.output,
            attention_post_norm=layer.attention_post_norm,
            mlp_norm=layer.mlp.norm,
            mlp=self._mlp(layer),
            is_mlp_summed=layer.mlp.is_summed,
            mlp_post_norm=layer.mlp_post_norm,
            scalar=layer.scalar,
        )

    def _attention(
        self, layer: DecoderLayer, cached: CachedLayer, batch: Batch
    ) -> CachedAttention | Function:
        attention = layer.attention
        if not (
            isinstance(attention, SelfAttention)
            and isinstance(cached, PagedLayer)
            and cached.backend.kernels is cpu
            and covers_cache(cached.cache.k)
        ):
            return partial(self._plain.attention, layer, cached)
        spec = attention.spec
        cascade = batch.cascade_for(spec.window) is not None
        layer_groups = 1 + len(batch.later_layer_groups)
        return CachedAttention(
            heads=Heads(spec.heads, spec.kv_heads, dim=spec.head_dim, value_dim=spec.head_dim),
            window=spec.window,
            qk_norm=attention.qk_norm,
            v_norm=spec.v_norm,
            sinks=attention.sinks,
            angles=layer.rotary,
            pages=layer_groups + cached.layer_group if cascade else cached.layer_group,
            cascade=cascade,
            **cached.cache._asdict(),
        )

    def _mlp(self, layer: DecoderLayer) -> GatedMlp | Function:
        mlp = layer.mlp
        if isinstance(mlp, DenseMlp) and mlp.activation in ("silu", *TANH_GELUS):
            return GatedMlp(mlp.gate_up, mlp.down, mlp.width, is_gelu=mlp.activation != "silu")
        return partial(self._plain.mlp, layer)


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
