"""A decoder's layers, recorded once as kernel calls, so that a step is one call from Python.

The kernels are those of the separate operations, and activations stay float32 between them. What
has no kernel here, such as routing, latent attention or a sum over ranks, is a Python function
within the recording. Each run of kernel calls between such functions becomes one `Program`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from batchline_kernels.cpu import rowwise
from batchline_kernels.cpu.attention import Attention, attention_calls
from batchline_kernels.cpu.attention_plan import Chunk, Heads, Mask, Plan, make_plan, variable_plan
from batchline_kernels.cpu.cascade import Prefixes, RecordedCascade
from batchline_kernels.cpu.kernel import Call, Offset, Value, Variable
from batchline_kernels.cpu.linear import PackedLinear
from batchline_kernels.cpu.program import Program

Values = Mapping[Variable, Value]
Run = Callable[[Values], None]
Function = Callable[[Tensor], Tensor]  # takes and returns (tokens, width)


class Buffer(Variable):
    """A variable for float32 rows, which are allocated anew for each step."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self.max_stride = 0

    def rows(self, width: int, stride: int | None = None) -> "Rows":
        stride = stride or width
        self.max_stride = max(self.max_stride, stride)
        return Rows(self, width, stride)


class Rows(NamedTuple):
    """The width and stride with which one operation uses a buffer."""

    buffer: Buffer
    width: int
    stride: int

    def tensor(self, values: Values, count: int) -> Tensor:
        memory = cast(Tensor, values[self.buffer])
        return memory.as_strided((count, self.width), (self.stride, 1))


class CachedAttention(NamedTuple):
    """What a layer's rotation, cache write and causal attention need in order to be recorded."""

    heads: Heads
    window: int | None
    qk_norm: Tensor | None  # (heads + KV heads, dim)
    v_norm: bool  # with no weight, and only beside `qk_norm`
    sinks: Tensor | None
    k: Tensor
    v: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    angles: Hashable  # its key in a step's angles
    pages: int  # its index in a step's pages
    cascade: bool = False  # whether those pages have shared prefixes


class GatedMlp(NamedTuple):
    gate_up: Function
    down: Function
    width: int
    is_gelu: bool = False


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Function
    qkv_width: int
    attention: CachedAttention | Function
    attended_width: int
    output: Function
    attention_post_norm: Tensor | None
    mlp_norm: Tensor
    mlp: GatedMlp | Function
    is_mlp_summed: bool  # over the ranks, by its own function
    mlp_post_norm: Tensor | None
    scalar: float  # of the residual, once it has the layer's results


class _Update(NamedTuple):
    """The result of half a layer, which the next norm's kernel adds to the residual."""

    rows: Rows
    post_norm: Tensor | None
    scalar: float = 1.0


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
        self._hidden = len(final_norm)
        self._tokens = Variable(int)
        self._residual = Variable(torch.float32)
        self._normed = Buffer().rows(self._hidden)
        self._projected = Buffer()  # QKV, or the gate and the other factor
        self._mixed = Buffer()  # attention's result, or the gated product
        self._update = Buffer()
        self._staged = Buffer()
        self._angles: dict[Hashable, tuple[Variable, Variable]] = {}
        self._pages: dict[int, _PageVariables] = {}
        self._plans: dict[tuple[int, Heads, Mask], Plan] = {}
        self._cascades: dict[tuple[int, Heads], RecordedCascade] = {}
        self._sum_over_ranks = sum_over_ranks

        self._steps: list[Call | Run] = []
        update = None
        for layer in layers:
            self._add_and_norm(update, layer.attention_norm)
            update = _Update(self._summed(self._self_attention(layer)), layer.attention_post_norm)
            self._add_and_norm(update, layer.mlp_norm)
            rows = self._mlp(layer.mlp)
            rows = rows if layer.is_mlp_summed else self._summed(rows)
            update = _Update(rows, layer.mlp_post_norm, layer.scalar)
        self._add_and_norm(update, final_norm)
        self._runs: list[Run] = []
        for are_calls, group in groupby(self._steps, key=lambda step: isinstance(step, Call)):
            steps: list[Any] = list(group)
            self._runs += [Program(steps)] if are_calls else steps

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
        normed = torch.empty_like(x)
        values: dict[Any, Any] = {self._tokens: tokens, self._residual: x}
        values[self._normed.buffer] = normed
        for buffer in (self._projected, self._mixed, self._update, self._staged):
            values[buffer] = torch.empty(tokens * buffer.max_stride, dtype=torch.float32)
        for key, variables in self._angles.items():
            values.update(zip(variables, angles[key], strict=True))
        for index, page_variables in self._pages.items():
            values.update(zip(page_variables, pages[index], strict=False))
        for (index, heads, mask), plan in self._plans.items():
            values.update(zip(plan, make_plan(pages[index].chunks, heads, mask), strict=True))
        for (index, _), cascade in self._cascades.items():
            values.update(cascade.values(cast(Prefixes, pages[index].prefixes), tokens))
        for run in self._runs:
            run(values)
        return normed

    def _add_and_norm(self, update: _Update | None, weight: Tensor) -> None:
        norm = rowwise.Norm(
            out=self._normed.buffer,
            residual=self._residual,
            update=None,
            update_stride=0,
            weight=_dense(weight),
            rows=self._tokens,
            width=self._hidden,
            eps=self._eps,
        )
        if update is not None:
            norm = norm._replace(
                update=update.rows.buffer,
                update_stride=update.rows.stride,
                update_weight=None if update.post_norm is None else _dense(update.post_norm),
                scalar=float(update.scalar),
            )
        self._steps.append(norm.call())

    def _self_attention(self, layer: Layer) -> Rows:
        qkv = self._apply(layer.qkv, self._normed, self._projected, layer.qkv_width)
        if isinstance(layer.attention, CachedAttention):
            self._rotate_and_store(layer.attention, qkv)
            attended = self._attend(layer.attention, qkv)
        else:
            attended = self._apply(layer.attention, qkv, self._mixed, layer.attended_width)
        return self._apply(layer.output, attended, self._update, self._hidden)

    def _rotate_and_store(self, attention: CachedAttention, qkv: Rows) -> None:
        heads = attention.heads
        norm_weight = None if attention.qk_norm is None else _dense(attention.qk_norm)
        if attention.v_norm:
            assert norm_weight is not None
            norm_weight = torch.cat([norm_weight, norm_weight.new_ones(heads.kv, heads.dim)])
        unset = (Variable(torch.float32), Variable(torch.float32))
        cos, sin = self._angles.setdefault(attention.angles, unset)
        rotate = rowwise.Rotate(
            x=qkv.buffer,
            stride=qkv.stride,
            cos=cos,
            sin=sin,
            norm_weight=norm_weight,
            rows=self._tokens,
            heads=heads.queries + heads.kv,
            dim=heads.dim,
            eps=self._eps,
            unrotated_heads=heads.kv if attention.v_norm else 0,
        )
        first_key = heads.queries * heads.dim
        first_value = first_key + heads.kv * heads.dim
        self._steps.append(rotate.call())
        write = partial(
            rowwise.WriteCache,
            stride=qkv.stride,
            slots=self._page_variables(attention).slots,
            tokens=self._tokens,
        )
        keys = write(Offset(qkv.buffer, first_key), cache=attention.k, scales=attention.k_scale)
        values = write(Offset(qkv.buffer, first_value), cache=attention.v, scales=attention.v_scale)
        self._steps += [keys.call(), values.call()]

    def _attend(self, attention: CachedAttention, qkv: Rows) -> Rows:
        heads = attention.heads
        attended = self._mixed.rows(heads.queries * heads.dim)
        pages = self._page_variables(attention)
        mask = Mask.of(window=attention.window, lookahead=0)
        plan = self._plans.setdefault((attention.pages, heads, mask), variable_plan())
        arguments = Attention(
            out=attended.buffer,
            q=qkv.buffer,
            q_stride=qkv.stride,
            k=attention.k,
            v=attention.v,
            table=pages.table,
            parents=pages.parents,
            scale=heads.dim**-0.5,
            k_scale=attention.k_scale,
            v_scale=attention.v_scale,
            sinks=None if attention.sinks is None else _dense(attention.sinks),
        )
        if attention.cascade:
            cascade = self._cascades.setdefault((attention.pages, heads), RecordedCascade(heads))
            self._steps += cascade.calls(arguments, plan, mask)
        else:
            self._steps += attention_calls(arguments, plan, heads, mask)
        return attended

    def _page_variables(self, attention: CachedAttention) -> _PageVariables:
        unset = _PageVariables._make(Variable(torch.int32) for _ in _PageVariables._fields)
        return self._pages.setdefault(attention.pages, unset)

    def _mlp(self, mlp: GatedMlp | Function) -> Rows:
        if not isinstance(mlp, GatedMlp):
            return self._apply(mlp, self._normed, self._update, self._hidden)
        gate_up = self._apply(mlp.gate_up, self._normed, self._projected, 2 * mlp.width)
        gated = self._mixed.rows(mlp.width)
        gate = rowwise.Gate(
            out=gated.buffer,
            gate_up=gate_up.buffer,
            stride=gate_up.stride,
            rows=self._tokens,
            width=mlp.width,
            is_gelu=mlp.is_gelu,
        )
        self._steps.append(gate.call())
        return self._apply(mlp.down, gated, self._update, self._hidden)

    def _summed(self, update: Rows) -> Rows:
        if self._sum_over_ranks is None:
            return update
        return self._apply(self._sum_over_ranks, update, self._mixed, self._hidden)

    def _apply(self, function: Function, x: Rows, target: Buffer, width: int) -> Rows:
        """Record target = function(x), as kernel calls for our matmul and otherwise in Python."""
        if isinstance(function, PackedLinear):
            out = target.rows(width, stride=function.padded_outputs)
            self._steps += function.calls(
                out=out.buffer,
                x=x.buffer,
                x_stride=x.stride,
                staged=self._staged.rows(function.staged_floats).buffer,
                rows=self._tokens,
            )
            return out

        out = target.rows(width)
        tokens = self._tokens

        def in_python(values: Values) -> None:
            count = cast(int, values[tokens])
            out.tensor(values, count).copy_(function(x.tensor(values, count).contiguous()))

        self._steps.append(in_python)
        return out


def _dense(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()
