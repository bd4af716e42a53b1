"""A mixture-of-experts MLP, and the loading of each family's way of storing its experts."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.loader import Loader
from batchline.spec.layers import ClampedGate, ExpertMlpSpec
from batchline.spec.model import ModelSpec, Share
from batchline_kernels.layer_reference import group_by_expert


class ExpertMlp:
    """Routes each token to its experts and sums their results. A rank has a share of each width."""

    def __init__(self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, layer: str) -> None:
        self._spec = spec
        self._gate = loader.gate(spec.expert.activation)
        if spec.clamped_gate:
            self._gate = partial(_clamped_gate, spec=spec.clamped_gate)
        self.norm = loader.tensor(f"{layer}.post_attention_layernorm.weight", model.hidden)
        router, load = ("router", _load_interleaved) if spec.interleaved else ("gate", _load_plain)
        outputs = {f"{layer}.mlp.{router}": spec.experts}
        self._router = loader.linear(outputs, inputs=model.hidden, bias=spec.router_bias)
        weights = load(spec, model.hidden, loader, f"{layer}.mlp")
        self._gate_up = loader.operations.grouped_linear(weights.gate_up, weights.gate_up_bias)
        self._down = loader.operations.grouped_linear(weights.down, weights.down_bias)

    def __call__(self, x: Tensor) -> Tensor:
        shares, chosen = self._route(x)  # (tokens, active)
        groups = group_by_expert(chosen, self._spec.experts)
        gate_up = self._gate_up(x, groups)  # (tokens * active, 2 * width)
        results = self._down(self._gate(gate_up), groups).unflatten(0, chosen.shape)
        return torch.bmm(shares[:, None].to(x.dtype), results).squeeze(1)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._router(x)
        if not self._spec.normalise:
            return logits.softmax(-1, dtype=torch.float32).topk(self._spec.active)
        best, chosen = logits.topk(self._spec.active)
        return best.softmax(-1, dtype=torch.float32), chosen


def _clamped_gate(gate_up: Tensor, spec: ClampedGate) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    gate = gate.clamp(max=spec.limit)
    up = up.clamp(-spec.limit, spec.limit)
    return gate * (spec.alpha * gate).sigmoid_() * (up + 1)


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # (experts, 2 * width, hidden), with the gate's rows first
    down: Tensor  # (experts, hidden, width)
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def _load_plain(spec: ExpertMlpSpec, hidden: int, loader: Loader, block: str) -> ExpertWeights:
    """Stack experts that are stored one by one, or fused as transformers holds them."""
    count = spec.experts
    width = loader.share(spec.expert.intermediate)
    like = torch.empty(0, dtype=loader.dtype, device=loader.device)
    gate_up = like.new_empty(count, 2, width.size, hidden)
    down = like.new_empty(count, hidden, width.size)
    fused = f"{block}.experts.gate_up_proj"
    gate_rows = width._replace(whole=2 * width.whole)
    up_rows = gate_rows._replace(start=width.whole + width.start)
    for index in range(count):
        if loader.weights.has(fused):
            one = Share(whole=count, start=index, size=1)
            gate_up[index, 0] = loader.tensor(fused, one, gate_rows, hidden)[0]
            gate_up[index, 1] = loader.tensor(fused, one, up_rows, hidden)[0]
            down[index] = loader.tensor(f"{block}.experts.down_proj", one, hidden, width)[0]
        else:
            expert = f"{block}.experts.{index}"
            gate_up[index, 0] = loader.tensor(f"{expert}.gate_proj.weight", width, hidden)
            gate_up[index, 1] = loader.tensor(f"{expert}.up_proj.weight", width, hidden)
            down[index] = loader.tensor(f"{expert}.down_proj.weight", hidden, width)
    return ExpertWeights(gate_up.flatten(1, 2), down)


def _load_interleaved(
    spec: ExpertMlpSpec, hidden: int, loader: Loader, block: str
) -> ExpertWeights:
    """Load gpt-oss's experts, which are transposed, and whose gate and up outputs alternate."""
    count = spec.experts
    width = loader.share(spec.expert.intermediate)
    gate_up = f"{block}.experts.gate_up_proj"
    down = f"{block}.experts.down_proj"
    return ExpertWeights(
        gate_up=_gate_first(loader.tensor(gate_up, count, hidden, width.times(2)).mT),
        down=loader.tensor(down, count, width, hidden).mT.contiguous(),
        gate_up_bias=_gate_first(loader.tensor(f"{gate_up}_bias", count, width.times(2))),
        down_bias=loader.summed_bias(f"{down}_bias", count, hidden),
    )


def _gate_first(alternating: Tensor) -> Tensor:
    return torch.cat([alternating[:, 0::2], alternating[:, 1::2]], dim=1).contiguous()
