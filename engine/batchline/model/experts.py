"""Mixture-of-experts MLPs, their routers, and each family's way of storing its experts."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.layers import DenseMlp
from batchline.model.loader import Loader
from batchline.spec.layers import ClampedGate, ExpertMlpSpec, SigmoidRouting
from batchline.spec.model import ModelSpec, Share
from batchline_kernels.layer_reference import group_by_expert


class Experts:
    """Sums the results of each token's chosen experts. A rank has a share of each one's width."""

    def __init__(self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, block: str) -> None:
        self._count = spec.experts
        self._gate = loader.gate(spec.expert.activation)
        if spec.clamped_gate:
            self._gate = partial(_clamped_gate, spec=spec.clamped_gate)
        load = _load_interleaved if spec.interleaved else _load_plain
        weights = load(spec, model.hidden, loader, block)
        self.gate_up = loader.operations.grouped_linear(weights.gate_up, weights.gate_up_bias)
        self.down = loader.operations.grouped_linear(weights.down, weights.down_bias)

    def __call__(self, x: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        """Run `x` through the `chosen` experts. They and their shares are (tokens, active)."""
        groups = group_by_expert(chosen, self._count)
        gate_up = self.gate_up(x, groups)  # (tokens * active, 2 * width)
        results = self.down(self._gate(gate_up), groups).unflatten(0, chosen.shape)
        return torch.bmm(shares[:, None].to(x.dtype), results).squeeze(1)


class SoftmaxRouter:
    def __init__(self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, name: str) -> None:
        self._spec = spec
        self.logits = loader.linear(
            {name: spec.experts}, inputs=model.hidden, bias=spec.router_bias
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        if not self._spec.normalise:
            return logits.softmax(-1, dtype=torch.float32).topk(self._spec.active)
        best, chosen = logits.topk(self._spec.active)
        return best.softmax(-1, dtype=torch.float32), chosen


class SigmoidRouter:
    """It computes in float32, as DeepSeek does: the biased scores differ by less than 16 bits."""

    def __init__(self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, name: str) -> None:
        assert spec.sigmoid is not None
        self._spec = spec
        self._routing: SigmoidRouting = spec.sigmoid
        weight = loader.float32(f"{name}.weight", spec.experts, model.hidden)
        self.logits = loader.operations.linear(weight, None)
        self.bias = loader.float32(f"{name}.e_score_correction_bias", spec.experts)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups, active_groups, scale = self._routing
        scores = self.logits(x.float()).sigmoid()
        biased = (scores + self.bias).unflatten(1, (groups, -1))
        if active_groups < groups:
            merit = biased.topk(2).values.sum(-1)
            left_out = merit.topk(groups - active_groups, largest=False).indices
            biased += torch.zeros_like(merit).scatter_(1, left_out, -math.inf)[..., None]
        chosen = biased.flatten(1).topk(self._spec.active).indices
        shares = scores.gather(1, chosen)
        if self._spec.normalise:
            shares /= shares.sum(-1, keepdim=True) + 1e-20
        return shares * scale, chosen


class ExpertMlp:
    """Routes each token to its experts, and adds the shared one's result if there is one."""

    is_summed = False

    def __init__(
        self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, block: str, norm: Tensor
    ) -> None:
        self.norm = norm
        router = SigmoidRouter if spec.sigmoid else SoftmaxRouter
        name = f"{block}.router" if spec.interleaved else f"{block}.gate"
        self.route = router(spec, model, loader, name)
        self.routed = Experts(spec, model, loader, block)
        self.shared = None
        if spec.shared:
            self.shared = DenseMlp(spec.shared, model, loader, f"{block}.shared_experts", norm)

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.routed(x, *self.route(x))
        return routed.add_(self.shared(x)) if self.shared else routed


class NormedBranches:
    """A dense MLP and experts side by side, each between norms of its own, as in Gemma 4.

    The norms before them and the router's differ only in their weights. So the input is normed
    once, with a weight of ones, and each of the three applies its own.
    """

    is_summed = True  # each branch has to be whole before its second norm

    def __init__(
        self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, layer: str, norm: Tensor
    ) -> None:
        assert spec.shared is not None
        self.norm = torch.ones_like(norm)
        self._normed = partial(loader.operations.add_and_norm, update=None, eps=model.norm_eps)
        self._ranks = loader.ranks
        self.shared = DenseMlp(spec.shared, model, loader, f"{layer}.mlp", norm)
        self.routed = Experts(spec, model, loader, layer)
        self.route = SoftmaxRouter(spec, model, loader, f"{layer}.router.proj")
        self.router_gain = loader.tensor(f"{layer}.router.scale", model.hidden) / model.hidden**0.5
        self.expert_scales = loader.float32(f"{layer}.router.per_expert_scale", spec.experts)
        self.routed_norm = loader.norm(f"{layer}.pre_feedforward_layernorm_2", model)
        self.shared_post_norm = loader.norm(f"{layer}.post_feedforward_layernorm_1", model)
        self.routed_post_norm = loader.norm(f"{layer}.post_feedforward_layernorm_2", model)

    def __call__(self, x: Tensor) -> Tensor:
        shares, chosen = self.route(x * self.router_gain)
        routed = self.routed(x * self.routed_norm, shares * self.expert_scales[chosen], chosen)
        shared = self.shared(x * self.shared.norm)
        if self._ranks.count > 1:
            shared, routed = self._ranks.all_reduce(torch.stack([shared, routed]))
        shared = self._normed(shared, weight=self.shared_post_norm)
        return shared.add_(self._normed(routed, weight=self.routed_post_norm))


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
