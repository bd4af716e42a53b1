"""Reads published operator timings, and works out the bytes and FLOPs behind each."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from batchline.spec.layers import DenseMlpSpec, Matrix
from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline_lab.simulation import operators
from batchline_lab.simulation.operators import Heads, Work, experts_reached
from batchline_lab.simulation.public_data.operator_tables import VLLM_VERSIONS, table_path
from batchline_lab.simulation.public_data.sources import RTX4090_FOLDER, read_records

# Per-tensor FP8 is left out: on Hopper its table takes five times as long a byte as the others.
EXPERT_OPERATORS = {"bfloat16": ("experts", 2), "fp8_block": ("experts_fp8", 1)}
POWER_LAW = "power_law_1.01"
POWER_LAW_SPREAD = 1.0  # fits that table's rows best, of 0.5, 1 and 1.5
DEEPSEEK_HIDDEN = 7168  # its router keeps a token within groups of experts, as no family here does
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
    num_key_value_heads: int
    head_dim: int
    kv_cache_dtype: str

    def heads(self) -> Heads:
        return Heads(
            query=self.num_heads,
            kv=self.num_key_value_heads,
            dim=self.head_dim,
            kv_bytes=1 if self.kv_cache_dtype == "fp8" else 2,
        )

    def operator(self, name: str) -> str:
        return f"{name}_fp8" if self.kv_cache_dtype == "fp8" else name


class AicPrefill(AicAttention):
    isl: int  # tokens in each prompt


class AicDecode(AicAttention):
    step: int  # tokens cached for each sequence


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
    for prefill in read_records(path("context_attention"), AicPrefill):
        if prefill.isl > 1:
            tokens = prefill.batch_size * prefill.isl
            work = operators.prefill_attention(
                heads=prefill.heads(),
                queries=tokens,
                keys=tokens,
                pairs=tokens * (prefill.isl + 1) / 2,
                longest=prefill.isl,
            )
            others[prefill.operator("prefill_attention")].append(Timing(work, prefill.seconds()))
    for decode in read_records(path("generation_attention"), AicDecode):
        keys = decode.batch_size * (decode.step + 1)
        work = operators.decode_attention(decode.heads(), decode.batch_size, keys)
        others[decode.operator("decode_attention")].append(Timing(work, decode.seconds()))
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
    return GpuTimings(gemms, others)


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
    heads = Heads(query=attention.heads, kv=attention.kv_heads, dim=attention.head_dim, kv_bytes=2)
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
