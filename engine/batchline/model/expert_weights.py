"""From each family's way of storing its experts to one stack of matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.loader import Loader
from batchline.model.operations import Linear
from batchline.spec.layers import ExpertMlpSpec
from batchline.spec.sharding import Share


class ExpertWeights(NamedTuple):
    router: Linear
    gate_up: Tensor  # (experts, 2 * width, hidden), with the gate's rows first
    down: Tensor  # (experts, hidden, width)
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def load_experts(spec: ExpertMlpSpec, hidden: int, loader: Loader, layer: str) -> ExpertWeights:
    block = f"{layer}.mlp"
    if spec.interleaved:
        return _load_interleaved(spec, hidden, loader, block)
    count = spec.experts
    width = loader.share(spec.expert.intermediate)
    router = loader.linear({f"{block}.gate": count}, inputs=hidden, bias=spec.router_bias)
    like = torch.empty(0, dtype=loader.dtype, device=loader.device)
    gate_up = like.new_empty(count, 2, width.size, hidden)
    down = like.new_empty(count, hidden, width.size)
    fused = f"{block}.experts.gate_up_proj"  # as transformers holds them, and can save them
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
    return ExpertWeights(router, gate_up.flatten(1, 2), down)


def _load_interleaved(
    spec: ExpertMlpSpec, hidden: int, loader: Loader, block: str
) -> ExpertWeights:
    """gpt-oss has its inputs before its outputs, and the gate's and up's outputs alternate."""
    count = spec.experts
    width = loader.share(spec.expert.intermediate)
    gate_up = f"{block}.experts.gate_up_proj"
    down = f"{block}.experts.down_proj"
    return ExpertWeights(
        router=loader.linear({f"{block}.router": count}, inputs=hidden, bias=spec.router_bias),
        gate_up=_gate_first(loader.tensor(gate_up, count, hidden, width.times(2)).mT),
        down=loader.tensor(down, count, width, hidden).mT.contiguous(),
        gate_up_bias=_gate_first(loader.tensor(f"{gate_up}_bias", count, width.times(2))),
        down_bias=loader.summed_bias(f"{down}_bias", count, hidden),
    )


def _gate_first(alternating: Tensor) -> Tensor:
    return torch.cat([alternating[:, 0::2], alternating[:, 1::2]], dim=1).contiguous()
