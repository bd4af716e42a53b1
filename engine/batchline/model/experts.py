"""An MLP of experts: route each token, run the chosen experts, and add up their results."""

import torch
from torch import Tensor

from batchline.model.expert_weights import load_experts
from batchline.model.loader import Loader
from batchline.spec.layers import ClampedGate, ExpertMlpSpec
from batchline.spec.model import ModelSpec
from batchline_kernels.expert_reference import group_by_expert


class ExpertMlp:
    """Every rank routes alike, and holds a share of each expert's width."""

    def __init__(self, spec: ExpertMlpSpec, model: ModelSpec, loader: Loader, layer: str) -> None:
        self._spec = spec
        self._plain_gate = loader.gate(spec.expert.activation)
        self.norm = loader.tensor(f"{layer}.post_attention_layernorm.weight", model.hidden)
        weights = load_experts(spec, model.hidden, loader, layer)
        self._router = weights.router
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

    def _gate(self, gate_up: Tensor) -> Tensor:
        if self._spec.clamped_gate:
            return _clamped_gate(gate_up, self._spec.clamped_gate)
        return self._plain_gate(gate_up)


def _clamped_gate(gate_up: Tensor, spec: ClampedGate) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    gate = gate.clamp(max=spec.limit)
    up = up.clamp(-spec.limit, spec.limit)
    return gate * (spec.alpha * gate).sigmoid_() * (up + 1)
