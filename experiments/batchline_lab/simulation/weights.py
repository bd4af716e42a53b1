"""What `weight_dtype` makes of a checkpoint: the bytes of a weight, and how it is scaled."""

from typing import NamedTuple

from batchline.checks import require_choice
from batchline.spec.layers import ExpertMlpSpec
from batchline.spec.model import ModelSpec

MXFP4_BYTES = 17 / 32  # 32 weights of four bits share a one-byte scale


class WeightFormat(NamedTuple):
    name: str  # "bf16", "fp8", "fp8_block" or "mxfp4"
    dense_bytes: int  # of a weight in attention's matrices, or in an MLP without experts
    expert_bytes: float

    @property
    def computes_in(self) -> str:
        return "fp8" if self.name.startswith("fp8") else "bf16"

    def mean_bytes(self, spec: ModelSpec) -> float:
        """Over all of the layers' weights."""
        in_experts = sum(
            layer.mlp.experts * layer.mlp.expert.parameters(spec.hidden)
            for layer in spec.layers
            if isinstance(layer.mlp, ExpertMlpSpec)
        )
        share = in_experts / spec.layer_parameters
        return self.dense_bytes + share * (self.expert_bytes - self.dense_bytes)


def weight_format(spec: ModelSpec, weight_dtype: str, element_bytes: int) -> WeightFormat:
    """`bf16` unpacks any checkpoint. `fp8` quantises a plain one, and leaves a quantised one be."""
    require_choice("weight_dtype", weight_dtype, ("bf16", "fp8"))
    if weight_dtype == "bf16":
        return WeightFormat("bf16", dense_bytes=element_bytes, expert_bytes=element_bytes)
    if spec.quantisation == "mxfp4":
        return WeightFormat("mxfp4", dense_bytes=element_bytes, expert_bytes=MXFP4_BYTES)
    return WeightFormat("fp8_block" if spec.scale_block else "fp8", dense_bytes=1, expert_bytes=1)


def on_quantised_checkpoint(spec: ModelSpec, weights: WeightFormat) -> str | None:
    """Where `weight_dtype` may not mean what its name says."""
    if spec.quantisation is not None and weights.name == "bf16":
        return (
            f"The checkpoint's {spec.quantisation} weights are priced as unpacked to 16 bits. "
            "weight_dtype=fp8 prices them as they are stored."
        )
    if weights.name == "mxfp4":
        return "The checkpoint is priced as stored: experts in MXFP4, and the rest in 16 bits."
    return None
