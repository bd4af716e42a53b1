"""Reads published operator timings, and works out the bytes and FLOPs behind each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from batchline.spec.layers import DenseMlpSpec, LatentAttentionSpec, Matrix
from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline_lab.simulation import operators
from batchline_lab.simulation.operators import Heads, Work, experts_reached
from batchline_lab.simulation.public_data.operator_tables import (
    LATENT_GPUS,
    VLLM_VERSIONS,
    sglang_table_path,
    table_path,
)
from batchline_lab.simulation.public_data.sources import RTX4090_FOLDER, read_records

# Per-tensor FP8 is left out: on Hopper its table takes five times as long a byte as the others.
EXPERT_OPERATORS = {"bfloat16": ("experts", 2), "fp8_block": ("experts_fp8", 1)}
POWER_LAW = "power_law_1.01"
POWER_LAW_SPREAD = 1.0  # fits that table's rows best, of 0.5, 1 and 1.5
DEEPSEEK_HIDDEN = (
    7168  # its router keeps a token within groups of experts, which `reached` does not count
)
# The RTX 4090's tables' names for a layer's operators. The matrices are in a spec's order.
MATRICES = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
SMALL_KERNELS = ("layernorm", "layernorm", "rotary_emb", "act_fn")


class Timing(NamedTuple):
    work: Work
    seconds: float


class GemmTiming(NamedTuple):
    """A GEMM is kept as sizes, because its work depends on a row tile that has to be fitted."""

    rows: int
    matrix: Matrix
    seconds: float


class GpuTimings(NamedTuple):
    gemms: dict[str, list[GemmTiming]]  # by dtype: bfloat16, fp8 and fp8_block
    others: dict[str, list[Timing]]  # by operator


class AicTiming(BaseModel):
    latency: float  # ms

    def seconds(self) -> float:
        return self.latency / 1000


class AicGemm(AicTiming):
    gemm_dtype: str
    m: int
    n: int
    k: int

    def is_on_every_gpu(self) -> bool:
        """Return whether every table has this size. The H100's odd ones would make it look slow."""
        is_power_of_two = self.m.bit_count() == 1
        return self.m in (17, 33, 65, 129) or (is_power_of_two and self.m <= 16384)


class AicAttention(AicTiming):
    batch_size: int
    num_heads: int
    kv_cache_dtype: str
    isl: int  # tokens in each prompt
    step: int  # tokens cached for each decode
    window_size: int = 0  # or 0 for none

    def element_bytes(self) -> int:
        return 1 if self.kv_cache_dtype == "fp8" else 2

    def operator(self, name: str) -> str:
        return f"{name}_fp8" if self.kv_cache_dtype == "fp8" else name

    def as_prefill(self, heads: Heads) -> Timing:
        tokens = self.batch_size * self.isl
        pairs = operators.visible_pairs(self.isl, reach=self.window_size or math.inf)
        work = operators.prefill_attention(
            heads, queries=tokens, keys=tokens, pairs=self.batch_size * pairs, longest=self.isl
        )
        return Timing(work, self.seconds())

    def as_decode(self, heads: Heads) -> Timing:
        keys = self.batch_size * min(self.step + 1, self.window_size or math.inf)
        return Timing(operators.decode_attention(heads, self.batch_size, keys), self.seconds())


class AicGroupedAttention(AicAttention):
    num_key_value_heads: int
    head_dim: int

    def heads(self) -> Heads:
        return operators.grouped_heads(
            self.num_heads, self.num_key_value_heads, self.head_dim, self.element_bytes()
        )


class AicLatentAttention(AicAttention):
    kernel_source: str

    def is_on_hopper(self) -> bool:
        return self.kernel_source == "flash_attention"


class AicAllReduce(AicTiming):
    backend: str
    num_gpus: int
    message_size: int  # 16-bit elements


class AicExperts(AicTiming):
    moe_dtype: str
    num_tokens: int
    hidden_size: int
    inter_size: int
    topk: int
    num_experts: int
    moe_tp_size: int
    moe_ep_size: int
    distribution: str

    def is_like_ours(self) -> bool:
        """Return whether every GPU holds a slice of every expert, as in `shard`."""
        return (
            self.moe_ep_size == 1
            and self.moe_dtype in EXPERT_OPERATORS
            and self.distribution in ("balanced", POWER_LAW)
            and self.hidden_size != DEEPSEEK_HIDDEN
        )

    def reached(self) -> float:
        if self.distribution == "balanced":
            return min(self.num_experts, self.num_tokens * self.topk)
        return experts_reached(self.num_tokens, self.num_experts, self.topk, POWER_LAW_SPREAD)


class RtxTiming(BaseModel):
    time_us: float

    def seconds(self) -> float:
        return self.time_us / 1e6


class RtxDense(RtxTiming):
    layer: str
    tokens: int = Field(validation_alias=AliasChoices("tokens", "sequences"))


class RtxAttention(RtxTiming):
    """A row times a step with a prompt chunk, with decodes, or with both."""

    prefill_chunk: int
    kv_prefill: int
    n_decode: int
    kv_decode: int


def aic_timings(data: Path, gpu: str) -> GpuTimings:
    def path(table: str) -> Path:
        return data / table_path(gpu, table)

    is_recent = VLLM_VERSIONS[gpu] == "0.24.0"
    gemm_tables = ("gemm", "gemm_fp8_block") if is_recent else ("gemm",)
    gemms: dict[str, list[GemmTiming]] = defaultdict(list)
    for gemm in chain(*(read_records(path(table), AicGemm) for table in gemm_tables)):
        if gemm.is_on_every_gpu():
            timing = GemmTiming(gemm.m, Matrix(outputs=gemm.n, inputs=gemm.k), gemm.seconds())
            gemms[gemm.gemm_dtype].append(timing)

    others: dict[str, list[Timing]] = defaultdict(list)
    for row in read_records(path("context_attention"), AicGroupedAttention):
        if row.isl > 1:
            others[row.operator("prefill_attention")].append(row.as_prefill(row.heads()))
    for row in read_records(path("generation_attention"), AicGroupedAttention):
        others[row.operator("decode_attention")].append(row.as_decode(row.heads()))
    for exchange in read_records(path("custom_allreduce"), AicAllReduce):
        if exchange.backend == "vllm_graph":
            work = operators.all_reduce(message_bytes=2 * exchange.message_size)
            others[f"all_reduce_{exchange.num_gpus}"].append(Timing(work, exchange.seconds()))
    expert_layers = read_records(path("moe"), AicExperts) if is_recent else []
    for layer in filter(AicExperts.is_like_ours, expert_layers):
        operator, weight_bytes = EXPERT_OPERATORS[layer.moe_dtype]
        work = operators.experts(
            hidden=layer.hidden_size,
            width=layer.inter_size // layer.moe_tp_size,
            rows=layer.num_tokens * layer.topk,
            reached=layer.reached(),
            weight_bytes=weight_bytes,
        )
        others[operator].append(Timing(work, layer.seconds()))
    if gpu in LATENT_GPUS:
        others |= latent_timings(data, gpu)
    return GpuTimings(gemms, others)


def latent_timings(data: Path, gpu: str) -> dict[str, list[Timing]]:
    """Return the timings of DeepSeek-V3's latent attention, by operator.

    On Hopper the prompts were timed absorbed, so that work is counted. Its FP8 rows are left out,
    because there SGLang converts the whole pool to 16 bits in every call.
    """
    whole = load_spec("deepseek-ai/DeepSeek-V3", prefer_built_in=True).layers[0].attention
    assert isinstance(whole, LatentAttentionSpec)
    timings: dict[str, list[Timing]] = defaultdict(list)
    for table in ("context_mla", "generation_mla"):
        for row in read_records(data / sglang_table_path(gpu, table), AicLatentAttention):
            if row.is_on_hopper() and row.kv_cache_dtype == "fp8":
                continue
            is_decode = table == "generation_mla"
            heads = operators.latent_heads(
                attention=replace(whole, heads=row.num_heads),
                element_bytes=row.element_bytes(),
                absorbed=is_decode or row.is_on_hopper(),
            )
            if is_decode:
                timings[row.operator("latent_decode")].append(row.as_decode(heads))
            elif row.isl > 1:
                timings[row.operator("latent_prefill")].append(row.as_prefill(heads))
    return timings


def _rtx4090_elementwise(rows: Sequence[RtxDense], spec: ModelSpec) -> list[Timing]:
    """Return the mean timing of a layer's four small kernels, for each number of tokens."""
    seconds = {(row.tokens, row.layer): row.seconds() for row in rows}
    attention = spec.layers[0].attention
    timings = []
    for tokens in sorted({row.tokens for row in rows}):
        works = operators.elementwise(
            tokens=tokens,
            hidden=spec.hidden,
            intermediate=spec.layers[0].mlp.width_per_token,
            rotated=(attention.heads + attention.kv_heads) * attention.head_dim,
            element_bytes=2,
        )
        mean_bytes = sum(work.bytes for work in works) / len(works)
        mean_seconds = sum(seconds[tokens, layer] for layer in SMALL_KERNELS) / len(SMALL_KERNELS)
        timings.append(Timing(Work(bytes=mean_bytes), mean_seconds))
    return timings


def _rtx4090_attention(folder: Path, spec: ModelSpec) -> dict[str, list[Timing]]:
    attention = spec.layers[0].attention
    heads = operators.grouped_heads(
        attention.heads, attention.kv_heads, attention.head_dim, element_bytes=2
    )
    steps = read_records(folder / "attention.csv", RtxAttention)
    without_decodes = {
        (step.prefill_chunk, step.kv_prefill): step.seconds() for step in steps if not step.n_decode
    }
    timings: dict[str, list[Timing]] = defaultdict(list)
    for step in steps:
        chunk = step.prefill_chunk
        cached = step.kv_prefill
        seconds = step.seconds()
        if not step.n_decode:
            work = operators.prefill_attention(
                heads=heads,
                queries=chunk,
                keys=cached + chunk,
                pairs=chunk * (cached + (chunk + 1) / 2),
                longest=cached + chunk,
            )
            timings["prefill_attention"].append(Timing(work, seconds))
            continue
        keys = step.n_decode * (step.kv_decode + 1)
        work = operators.decode_attention(heads, step.n_decode, keys)
        chunk_alone = without_decodes.get((chunk, cached))
        if not chunk:
            timings["decode_attention"].append(Timing(work, seconds))
        elif chunk_alone and seconds > 1.2 * chunk_alone:  # a smaller difference is mostly noise
            timings["decode_attention_mixed"].append(Timing(work, seconds - chunk_alone))
    return timings


def rtx4090_timings(data: Path) -> GpuTimings:
    folder = data / RTX4090_FOLDER
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    layer = spec.layers[0]
    assert isinstance(layer.mlp, DenseMlpSpec)
    matrices = (*layer.attention.matrices(spec.hidden), *layer.mlp.matrices(spec.hidden))
    sizes = dict(zip(MATRICES, matrices, strict=True), lm_head=Matrix(spec.vocab, spec.hidden))
    dense = read_records(folder / "dense.csv", RtxDense)
    gemms = [
        GemmTiming(row.tokens, sizes[row.layer], row.seconds())
        for row in dense + read_records(folder / "per_sequence.csv", RtxDense)
        if row.layer in sizes
    ]
    others = {"elementwise": _rtx4090_elementwise(dense, spec), **_rtx4090_attention(folder, spec)}
    return GpuTimings({"bfloat16": gemms}, others)
