"""The kernels whose time follows from a step's number of tokens: all of them but attention."""

from typing import NamedTuple

from batchline.spec.layers import DenseMlpSpec, ExpertMlpSpec, LayerSpec, Matrix
from batchline.spec.model import ModelSpec
from batchline_lab.simulation import operators
from batchline_lab.simulation.hardware import Hardware
from batchline_lab.simulation.operators import Roofline, Work
from batchline_lab.simulation.routing import experts_reached
from batchline_lab.simulation.weights import WeightFormat

# By weight format, the curves that can price it. The first that the profile has is used.
GEMM_CURVES = {
    "bf16": ("gemm",),
    "mxfp4": ("gemm",),
    "fp8": ("gemm_fp8", "gemm"),
    "fp8_block": ("gemm_fp8_block", "gemm_fp8", "gemm"),
}
EXPERT_CURVES = {
    "bf16": ("experts", "gemm"),
    "mxfp4": ("experts", "gemm"),
    "fp8": ("experts_fp8", "experts", "gemm_fp8", "gemm"),
    "fp8_block": ("experts_fp8", "experts", "gemm_fp8", "gemm"),
}


class LayerCost(NamedTuple):
    seconds: float
    weight_bytes: float  # that it reads


class TokenCosts:
    """Of one GPU's `shard` of a model."""

    def __init__(
        self,
        shard: ModelSpec,
        hardware: Hardware,
        weights: WeightFormat,
        gpus: int,
        expert_spread: float,
    ) -> None:
        self._shard = shard
        self._hardware = hardware
        self._weights = weights
        self._expert_spread = expert_spread
        self._all_reduce = hardware.all_reduce(gpus)
        self._gemm = hardware.first_curve(*GEMM_CURVES[weights.name])
        self._experts = hardware.first_curve(*EXPERT_CURVES[weights.name])

    def layer(self, layer: LayerSpec, tokens: int) -> LayerCost:
        hidden = self._shard.hidden
        matrices: tuple[Matrix, ...] = layer.attention.matrices(hidden)
        if isinstance(layer.mlp, DenseMlpSpec):
            matrices += layer.mlp.matrices(hidden)
        dense_bytes = self._weights.dense_bytes
        seconds = sum(self._time_gemm(self._gemm, tokens, each, dense_bytes) for each in matrices)
        weight_bytes: float = sum(matrix.parameters for matrix in matrices) * dense_bytes

        if isinstance(layer.mlp, ExpertMlpSpec):
            routed = self._routed(layer.mlp, tokens)
            seconds += routed.seconds
            weight_bytes += routed.weight_bytes
        seconds += self._time_small_kernels(layer, tokens)
        return LayerCost(seconds + 2 * self._time_exchange(tokens * hidden), weight_bytes)

    def head_seconds(self, rows: int, whole_vocab: int) -> float:
        """The LM head's shards' logits are gathered, which is half an all-reduce's traffic."""
        head = Matrix(self._shard.vocab, self._shard.hidden)
        return self._time_unquantised(rows, head) + self._time_exchange(rows * whole_vocab / 2)

    def _routed(self, mlp: ExpertMlpSpec, tokens: int) -> LayerCost:
        hidden = self._shard.hidden
        work = operators.experts(
            hidden=hidden,
            width=mlp.expert.intermediate,
            rows=tokens * mlp.active,
            reached=experts_reached(tokens, mlp.experts, mlp.active, self._expert_spread),
            weight_bytes=self._weights.expert_bytes,
        )
        router_s = self._time_unquantised(tokens, Matrix(mlp.experts, hidden))
        return LayerCost(router_s + self._experts.time(work), work.bytes)

    def _time_small_kernels(self, layer: LayerSpec, tokens: int) -> float:
        attention = layer.attention
        element_bytes = self._hardware.element_bytes
        rotated = (attention.heads + attention.kv_heads) * attention.head_dim
        kernels = operators.elementwise(
            tokens=tokens,
            hidden=self._shard.hidden,
            # The experts' curve includes their activation.
            intermediate=layer.mlp.intermediate if isinstance(layer.mlp, DenseMlpSpec) else 0,
            rotated=rotated,
            element_bytes=element_bytes,
        )
        if attention.qk_norm:  # one norm for q and one for k
            kernels += [Work(tokens * rotated * element_bytes)] * 2
        return sum(self._hardware.operators["elementwise"].time(work) for work in kernels)

    def _time_unquantised(self, rows: int, matrix: Matrix) -> float:
        curve = self._hardware.operators["gemm"]
        return self._time_gemm(curve, rows, matrix, self._hardware.element_bytes)

    def _time_gemm(self, curve: Roofline, rows: int, matrix: Matrix, weight_bytes: int) -> float:
        work = operators.gemm(
            rows=rows,
            outputs=matrix.outputs,
            inputs=matrix.inputs,
            weight_bytes=weight_bytes,
            row_tile=self._hardware.gemm_row_tile,
        )
        return curve.time(work)

    def _time_exchange(self, elements: float) -> float:
        if self._all_reduce is None:
            return 0.0
        return self._all_reduce.time(operators.all_reduce(elements * self._hardware.element_bytes))
