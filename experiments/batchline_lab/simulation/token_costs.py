"""Prices the kernels whose time follows from a step's number of tokens: all but attention."""

from typing import NamedTuple

from batchline.checks import require_choice
from batchline.spec.layers import DenseMlpSpec, ExpertMlpSpec, LayerSpec, Matrix
from batchline.spec.model import ModelSpec
from batchline_lab.simulation import operators
from batchline_lab.simulation.hardware import Hardware
from batchline_lab.simulation.operators import Roofline, Work

MXFP4_BYTES = 17 / 32  # 32 weights of four bits share a one-byte scale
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


class WeightFormat(NamedTuple):
    name: str  # "bf16", "fp8", "fp8_block" or "mxfp4"
    dense_bytes: int  # of a weight in attention's matrices, or in an MLP without experts
    expert_bytes: float

    def mean_bytes(self, spec: ModelSpec) -> float:
        """Return the mean bytes of a weight, over all of the layers' weights."""
        in_experts = sum(
            layer.mlp.experts * layer.mlp.expert.parameters(spec.hidden)
            for layer in spec.layers
            if isinstance(layer.mlp, ExpertMlpSpec)
        )
        share = in_experts / spec.layer_parameters
        return self.dense_bytes + share * (self.expert_bytes - self.dense_bytes)


def weight_format(spec: ModelSpec, weight_dtype: str, element_bytes: int) -> WeightFormat:
    """Return how `weight_dtype` stores a checkpoint.

    `bf16` unpacks any checkpoint. `fp8` quantises a plain one, and leaves a quantised one as it is.
    """
    require_choice("weight_dtype", weight_dtype, ("bf16", "fp8"))
    if weight_dtype == "bf16":
        return WeightFormat("bf16", dense_bytes=element_bytes, expert_bytes=element_bytes)
    if spec.quantisation == "mxfp4":
        return WeightFormat("mxfp4", dense_bytes=element_bytes, expert_bytes=MXFP4_BYTES)
    return WeightFormat("fp8_block" if spec.scale_block else "fp8", dense_bytes=1, expert_bytes=1)


class LayerCost(NamedTuple):
    seconds: float
    weight_bytes: float  # that it reads


class TokenCosts(NamedTuple):
    """Prices one GPU's `shard` of a model."""

    shard: ModelSpec
    hardware: Hardware
    weights: WeightFormat
    all_reduce: Roofline | None  # None on one GPU
    expert_spread: float

    def layer(self, layer: LayerSpec, tokens: int) -> LayerCost:
        hidden = self.shard.hidden
        matrices: tuple[Matrix, ...] = layer.attention.matrices(hidden)
        if isinstance(layer.mlp, DenseMlpSpec):
            matrices += layer.mlp.matrices(hidden)
        dense_bytes = self.weights.dense_bytes
        gemm = self.hardware.first_curve(*GEMM_CURVES[self.weights.name])
        seconds = sum(self._time_gemm(gemm, tokens, each, dense_bytes) for each in matrices)
        weight_bytes: float = sum(matrix.parameters for matrix in matrices) * dense_bytes

        if isinstance(layer.mlp, ExpertMlpSpec):
            routed = self._routed(layer.mlp, tokens)
            seconds += routed.seconds
            weight_bytes += routed.weight_bytes
        seconds += self._time_small_kernels(layer, tokens)
        return LayerCost(seconds + 2 * self._time_exchange(tokens * hidden), weight_bytes)

    def head_seconds(self, rows: int, whole_vocab: int) -> float:
        """Return the LM head's seconds. Gathering its logits is half an all-reduce's traffic."""
        head = Matrix(self.shard.vocab, self.shard.hidden)
        return self._time_unquantised(rows, head) + self._time_exchange(rows * whole_vocab / 2)

    def _routed(self, mlp: ExpertMlpSpec, tokens: int) -> LayerCost:
        hidden = self.shard.hidden
        work = operators.experts(
            hidden=hidden,
            width=mlp.expert.intermediate,
            rows=tokens * mlp.active,
            reached=operators.experts_reached(tokens, mlp.experts, mlp.active, self.expert_spread),
            weight_bytes=self.weights.expert_bytes,
        )
        router_s = self._time_unquantised(tokens, Matrix(mlp.experts, hidden))
        curve = self.hardware.first_curve(*EXPERT_CURVES[self.weights.name])
        return LayerCost(router_s + curve.time(work), work.bytes)

    def _time_small_kernels(self, layer: LayerSpec, tokens: int) -> float:
        attention = layer.attention
        element_bytes = self.hardware.element_bytes
        rotated = (attention.heads + attention.kv_heads) * attention.head_dim
        kernels = operators.elementwise(
            tokens=tokens,
            hidden=self.shard.hidden,
            # The experts' curve includes their activation.
            intermediate=layer.mlp.intermediate if isinstance(layer.mlp, DenseMlpSpec) else 0,
            rotated=rotated,
            element_bytes=element_bytes,
        )
        if attention.qk_norm:  # one norm for q and one for k
            kernels += [Work(tokens * rotated * element_bytes)] * 2
        return sum(self.hardware.operators["elementwise"].time(work) for work in kernels)

    def _time_unquantised(self, rows: int, matrix: Matrix) -> float:
        curve = self.hardware.operators["gemm"]
        return self._time_gemm(curve, rows, matrix, self.hardware.element_bytes)

    def _time_gemm(self, curve: Roofline, rows: int, matrix: Matrix, weight_bytes: int) -> float:
        return curve.time(operators.gemm(rows, matrix, weight_bytes, self.hardware.gemm_row_tile))

    def _time_exchange(self, elements: float) -> float:
        if self.all_reduce is None:
            return 0.0
        return self.all_reduce.time(operators.all_reduce(elements * self.hardware.element_bytes))
