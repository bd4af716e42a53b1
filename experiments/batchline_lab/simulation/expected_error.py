"""Says what error to expect of a simulated result, and what puts it outside the validation.

bench/calibrate.py writes the figures, from fits that left out a whole model or GPU at a time.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from pydantic import BaseModel

from batchline.config import EngineConfig
from batchline.spec.layers import LatentAttentionSpec
from batchline.spec.model import ModelSpec
from batchline_lab.simulation.cost_model import FLASH_BLOCK, CostModel
from batchline_lab.simulation.hardware import (
    BUILT_IN_GPUS,
    LATENT_OPERATORS,
    PROFILES,
    Basis,
    Hardware,
    ProfileFile,
    load_hardware,
)
from batchline_lab.simulation.token_costs import WeightFormat

VALIDATION = PROFILES / "validation.json"
LATENT_VALIDATION = PROFILES / "validation_latent.json"  # from DeepSeek's runs
MAX_FLASH_HEAD_DIM = 256  # larger heads need other kernels than those that were timed
# Settings that every validated run had at its default, and that change what a step costs.
ONLY_AT_DEFAULT = (
    "policy",
    "kv_admission",
    "prefix_caching",
    "block_size",
    "cuda_graphs",
    "cascade",
    "speculation",
)


class Errors(BaseModel):
    """These are percentiles of the absolute relative error in a run's mean."""

    runs: int
    median: float
    p90: float


class Case(BaseModel):
    basis: Basis
    engine: str | None = None  # None for all runs together
    overlap: bool | None = None
    tpot: Errors
    ttft: Errors | None = None


class Coverage(BaseModel):
    hardware: list[str]
    weights: list[str]
    gpus: list[int]
    head_dims: list[int]
    chunk_sizes: list[int]
    min_parameters: int  # in a model's layers
    max_parameters: int
    max_running: int
    longest_request: int


class Validation(ProfileFile):
    cases: list[Case]
    covers: Coverage


class RunSize(NamedTuple):
    max_running: int
    longest_request: int  # prompt and output


class Expectation(NamedTuple):
    """An expectation has no errors where no published run is like enough to tell them."""

    tpot: Errors | None
    ttft: Errors | None
    outside: list[str]  # what no validated run had


def expect(
    costs: CostModel, config: EngineConfig, engine_profile: str, size: RunSize
) -> Expectation:
    hardware = costs.hardware
    is_scaled = hardware.basis in ("data sheet", "gpu suite")
    if not (_is_built_in(hardware) or is_scaled):
        return Expectation(tpot=None, ttft=None, outside=["this hardware profile"])

    validation = Validation.model_validate_json(VALIDATION.read_bytes())
    basis = "data sheet" if is_scaled else "operator timings"
    cases = {(case.engine, case.overlap): case for case in validation.cases if case.basis == basis}
    overlap = config.overlaps(hardware.overlaps)
    alike = cases.get((engine_profile, overlap))
    same_mode = cases["vllm", overlap]  # the one engine that was measured in both
    tpot: Errors | None = (alike or same_mode).tpot
    ttft = same_mode.ttft
    if _has_latent_attention(costs.spec):
        validation = Validation.model_validate_json(LATENT_VALIDATION.read_bytes())
        cases = {(case.engine, case.overlap): case for case in validation.cases}
        alike = cases.get((engine_profile, overlap))
        latent = validation.cases[0]  # every engine's are the same
        tpot = max(latent.tpot, same_mode.tpot, key=attrgetter("median"))
        ttft = latent.ttft if overlap else None
    if _has_large_heads(costs.spec):
        tpot = ttft = None

    outside = []
    if is_scaled or hardware.name not in validation.covers.hardware:
        outside.append("this card")
    if alike is None:
        outside.append(f"engine_profile={engine_profile} with overlap={str(overlap).lower()}")
    elif alike.ttft is None:
        outside.append("TTFT without both engine_profile=vllm and overlap=true")
    outside += _unseen_in_model(costs, validation.covers)
    outside += _unseen_in_settings(config, size, validation.covers)
    return Expectation(tpot=tpot, ttft=ttft, outside=outside)


def attention_note(costs: CostModel) -> str | None:
    """Return a note for the user on what the price of an unusual attention rests on."""
    if _has_large_heads(costs.spec):
        return (
            f"No published run has heads of over {MAX_FLASH_HEAD_DIM}. They are priced by their "
            "bytes and FLOPs on the curves of smaller ones, and real kernels can be several times "
            "as slow, above all on long prompts."
        )
    if not _has_latent_attention(costs.spec):
        return None
    if "latent_decode" not in costs.hardware.operators:
        return (
            f"The {costs.hardware.name} profile has no timings of latent attention, so it is "
            "priced by its bytes and FLOPs on the curves of plain attention."
        )
    return (
        "Latent attention is priced from SGLang's kernels. Its errors are those on DeepSeek's runs "
        "that appear not to speculate: drafting with the model's own head can be twice as fast."
    )


def block_size_note(costs: CostModel) -> str | None:
    """Return a note for the user if the curves were not timed with this block size."""
    if costs.block_size == FLASH_BLOCK:
        return None
    if costs.hardware.paging is None:
        return (
            f"block_size changes no simulated kernel time on {costs.hardware.name}, for want of "
            "timings: only memory use and prefix hits differ."
        )
    return (
        f"block_size costs time on {costs.hardware.name}. The built-in cost is fitted to a vLLM of "
        "2024 with blocks of 8 to 128, and extrapolated beyond them."
    )


def quantised_checkpoint_note(spec: ModelSpec, weights: WeightFormat) -> str | None:
    """Return a note for the user where `weight_dtype` may not mean what its name says."""
    if spec.quantisation is not None and weights.name == "bf16":
        return (
            f"The checkpoint's {spec.quantisation} weights are priced as unpacked to 16 bits. "
            "weight_dtype=fp8 prices them as they are stored."
        )
    if weights.name == "mxfp4":
        return "The checkpoint is priced as stored: experts in MXFP4, and the rest in 16 bits."
    return None


def _is_built_in(hardware: Hardware) -> bool:
    """Return whether it is a built-in profile, or a release's copy from before latent attention."""
    if hardware.name not in BUILT_IN_GPUS:
        return False
    built_in = load_hardware(hardware.name)
    latent = {name: curve for name, curve in built_in.operators.items() if name in LATENT_OPERATORS}
    return hardware.model_copy(update={"operators": latent | hardware.operators}) == built_in


def _has_latent_attention(spec: ModelSpec) -> bool:
    return any(isinstance(layer.attention, LatentAttentionSpec) for layer in spec.layers)


def _has_large_heads(spec: ModelSpec) -> bool:
    return any(layer.attention.head_dim > MAX_FLASH_HEAD_DIM for layer in spec.layers)


def _unseen_in_model(costs: CostModel, covers: Coverage) -> Iterator[str]:
    attentions = {layer.attention for layer in costs.spec.layers}
    if costs.spec.layer_parameters < covers.min_parameters:
        yield f"a model with under {covers.min_parameters / 1e9:.0f} B parameters in its layers"
    if costs.spec.layer_parameters > covers.max_parameters:
        yield f"a model with over {covers.max_parameters / 1e9:.0f} B parameters in its layers"
    if any(attention.window for attention in attentions):
        yield "sliding windows"
    for head_dim in sorted({attention.head_dim for attention in attentions} - {*covers.head_dims}):
        yield f"heads of {head_dim}"
    if _has_latent_attention(costs.spec) and "latent_decode" not in costs.hardware.operators:
        yield "latent attention without its timings"
    if costs.weights.name not in covers.weights:
        yield f"{costs.weights.name} weights"
    if costs.gpus not in covers.gpus:
        yield f"tensor_parallel={costs.gpus}"


def _unseen_in_settings(config: EngineConfig, size: RunSize, covers: Coverage) -> Iterator[str]:
    defaults = EngineConfig()
    for name in ONLY_AT_DEFAULT:
        if getattr(config, name) != getattr(defaults, name):
            yield f"a {name} other than {str(getattr(defaults, name)).lower()}"
    if config.chunk_size not in covers.chunk_sizes:
        yield f"a chunk_size other than {' or '.join(map(str, covers.chunk_sizes))}"
    if config.kv_dtype == "int8":
        yield "kv_dtype=int8"
    if size.max_running > covers.max_running:
        yield f"over {covers.max_running:,} requests at once"
    if size.longest_request > covers.longest_request:
        yield f"requests of over {covers.longest_request:,} tokens"
