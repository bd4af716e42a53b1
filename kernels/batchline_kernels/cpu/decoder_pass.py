"""A decoder's layers, recorded once as kernel calls, so that a step is one call from Python.

The kernels are those of the separate operations, and activations stay float32 between them.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.attention import Attention, attention_calls
from batchline_kernels.cpu.attention_plan import Chunk, Heads, Mask, Plan, make_plan, variable_plan
from batchline_kernels.cpu.cascade import Prefixes, RecordedCascade
from batchline_kernels.cpu.experts import BranchNorms, RoutedMlp
from batchline_kernels.cpu.kernel import Variable
from batchline_kernels.cpu.latent import Absorption, HeadGroups
from batchline_kernels.cpu.linear import group_by_head
from batchline_kernels.cpu.recording import Function, GatedMlp, Recording, Rows, dense


class CachedAttention(NamedTuple):
    """What a layer's rotation, cache write and causal attention need in order to be recorded."""

    heads: Heads
    scale: float
    k: Tensor
    v: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    angles: Hashable  # its key in a step's angles
    pages: int  # its index in a step's pages
    cascade: bool = False  # whether those pages have shared prefixes
    window: int | None = None
    qk_norm: Tensor | None = None  # (heads + KV heads, dim)
    v_norm: bool = False  # with no weight, and only beside `qk_norm`
    sinks: Tensor | None = None
    absorption: Absorption | None = None  # of latent attention, whose `v` is a view of `k`


class Branches(NamedTuple):
    mlp: RoutedMlp
    norms: BranchNorms


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Function
    qkv_width: int
    attention: CachedAttention | Function
    attended_width: int
    output: Function
    attention_post_norm: Tensor | None
    mlp_norm: Tensor
    mlp: GatedMlp | RoutedMlp | Branches | Function
    is_mlp_summed: bool  # over the ranks, within `mlp`
    mlp_post_norm: Tensor | None
    scalar: float  # of the residual, once it has the layer's results


class Pages(NamedTuple):
    """A step's int32 slots and blocks in the cache, for the layers that share a block table."""

    slots: Tensor
    table: Tensor
    parents: Tensor
    chunks: Sequence[Chunk]
    prefixes: Prefixes | None = None  # with these, their members' chunks cover only their tails


class _PageVariables(NamedTuple):
    slots: Variable
    table: Variable
    parents: Variable


class DecoderPass:
    """Records the layers when it is made, and runs them on a step's tokens when it is called."""

    def __init__(
        self,
        layers: Sequence[Layer],
        final_norm: Tensor,
        eps: float,
        sum_over_ranks: Function | None = None,
    ) -> None:
        self._eps = float(eps)
        self._recording = recording = Recording(sum_over_ranks)
        hidden = len(final_norm)
        self._residual = Rows(Variable(torch.float32), hidden, stride=hidden)
        self._normed = recording.rows("normed", hidden)
        self._angles: dict[Hashable, tuple[Variable, Variable]] = {}
        self._pages: dict[int, _PageVariables] = {}
        self._plans: dict[tuple[int, Heads, Mask], Plan] = {}
        self._cascades: dict[tuple[int, Heads], RecordedCascade] = {}
        self._head_groups: dict[int, HeadGroups] = {}

        # Each half's result is added to the residual by the next one's norm.
        norm = partial(recording.norm, self._normed, self._residual, eps=eps)
        norm(layers[0].attention_norm)
        next_norms = [*(layer.attention_norm for layer in layers[1:]), final_norm]
        for layer, next_norm in zip(layers, next_norms, strict=True):
            update = recording.summed(self._self_attention(layer), "mixed")
            norm(layer.mlp_norm, update=update, update_weight=layer.attention_post_norm)
            update = self._mlp(layer.mlp)
            if not layer.is_mlp_summed:
                update = recording.summed(update, "mixed")
            norm(next_norm, update=update, update_weight=layer.mlp_post_norm, scalar=layer.scalar)

    def __call__(
        self,
        x: Tensor,
        angles: Mapping[Hashable, tuple[Tensor, Tensor]],
        pages: Sequence[Pages],
    ) -> Tensor:
        """Return the final hidden states. `x`, which is overwritten, and `angles` are float32.

        Both must be contiguous.
        """
        tokens = len(x)
        values: dict[Any, Any] = {self._residual.buffer: x}
        for key, variables in self._angles.items():
            values.update(zip(variables, angles[key], strict=True))
        for index, page_variables in self._pages.items():
            values.update(zip(page_variables, pages[index], strict=False))
        for (index, heads, mask), plan in self._plans.items():
            values.update(zip(plan, make_plan(pages[index].chunks, heads, mask), strict=True))
        for (index, _), cascade in self._cascades.items():
            values.update(cascade.values(cast(Prefixes, pages[index].prefixes), tokens))
        for count, groups in self._head_groups.items():
            values.update(zip(groups, group_by_head(tokens, count), strict=True))
        self._recording(tokens, values)
        return self._normed.tensor(values, tokens)

    def _self_attention(self, layer: Layer) -> Rows:
        recording = self._recording
        attention = layer.attention
        qkv = recording.apply(layer.qkv, self._normed, "projected", layer.qkv_width)
        if not isinstance(attention, CachedAttention):
            attended = recording.apply(attention, qkv, "mixed", layer.attended_width)
        elif absorption := attention.absorption:
            heads = attention.heads
            groups = self._head_groups.setdefault(heads.queries, HeadGroups.unset())
            angles = self._angle_variables(attention)
            q, entries = absorption.record_queries(recording, qkv, heads, angles, groups)
            self._write(attention, entries, attention.k, attention.k_scale)
            attended = absorption.record_values(recording, self._attend(attention, q), groups)
        else:
            self._rotate_and_store(attention, qkv)
            attended = self._attend(attention, qkv)
        return recording.apply(layer.output, attended, "update", self._normed.width)

    def _rotate_and_store(self, attention: CachedAttention, qkv: Rows) -> None:
        heads = attention.heads
        norm_weight = None if attention.qk_norm is None else dense(attention.qk_norm)
        if attention.v_norm:
            assert norm_weight is not None
            norm_weight = torch.cat([norm_weight, norm_weight.new_ones(heads.kv, heads.dim)])
        cos, sin = self._angle_variables(attention)
        rotate = rowwise.Rotate(
            x=qkv.buffer,
            stride=qkv.stride,
            head_stride=heads.dim,
            cos=cos,
            sin=sin,
            norm_weight=norm_weight,
            rows=self._recording.tokens,
            heads=heads.queries + heads.kv,
            dim=heads.dim,
            eps=self._eps,
            unrotated_heads=heads.kv if attention.v_norm else 0,
        )
        self._recording.steps.append(rotate.call())
        keys = qkv.columns(heads.queries * heads.dim, heads.kv * heads.dim)
        self._write(attention, keys, attention.k, attention.k_scale)
        self._write(attention, keys.columns(keys.width, keys.width), attention.v, attention.v_scale)

    def _write(
        self, attention: CachedAttention, rows: Rows, cache: Tensor, scales: Tensor | None
    ) -> None:
        write = rowwise.WriteCache(
            rows=rows.start,
            stride=rows.stride,
            slots=self._page_variables(attention).slots,
            tokens=self._recording.tokens,
            cache=cache,
            scales=scales,
        )
        self._recording.steps.append(write.call())

    def _attend(self, attention: CachedAttention, q: Rows) -> Rows:
        heads = attention.heads
        attended = self._recording.rows("mixed", heads.queries * heads.value_dim)
        pages = self._page_variables(attention)
        mask = Mask.of(window=attention.window, lookahead=0)
        plan = self._plans.setdefault((attention.pages, heads, mask), variable_plan())
        arguments = Attention(
            out=attended.buffer,
            q=q.buffer,
            q_stride=q.stride,
            k=attention.k,
            v=attention.v,
            table=pages.table,
            parents=pages.parents,
            scale=attention.scale,
            k_scale=attention.k_scale,
            v_scale=attention.v_scale,
            sinks=None if attention.sinks is None else dense(attention.sinks),
        )
        if attention.cascade:
            cascade = self._cascades.setdefault((attention.pages, heads), RecordedCascade(heads))
            self._recording.steps += cascade.calls(arguments, plan, mask)
        else:
            self._recording.steps += attention_calls(arguments, plan, heads, mask)
        return attended

    def _angle_variables(self, attention: CachedAttention) -> tuple[Variable, Variable]:
        unset = (Variable(torch.float32), Variable(torch.float32))
        return self._angles.setdefault(attention.angles, unset)

    def _page_variables(self, attention: CachedAttention) -> _PageVariables:
        unset = _PageVariables._make(Variable(torch.int32) for _ in _PageVariables._fields)
        return self._pages.setdefault(attention.pages, unset)

    def _mlp(self, mlp: GatedMlp | RoutedMlp | Branches | Function) -> Rows:
        recording = self._recording
        if isinstance(mlp, GatedMlp):
            return recording.gated_mlp(mlp, self._normed, "update")
        if isinstance(mlp, RoutedMlp):
            return mlp.record(recording, self._normed)
        if isinstance(mlp, Branches):
            return mlp.mlp.record_between_norms(recording, self._residual, mlp.norms, self._eps)
        return recording.apply(mlp, self._normed, "update", self._normed.width)
