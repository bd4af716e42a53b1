"""Recipes for subsets of aiconfigurator's operator timings, from Parquet to CSV."""

import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from batchline_lab.simulation.public_data.sources import (
    Recipe,
    Source,
    aic_source,
    as_csv,
    require_columns,
)

# The values to keep, by a column or by several taken together.
Filter = Mapping[str | tuple[str, ...], Collection[object]]

# The vLLM whose kernels were timed. The A100's tables have no windows, experts or FP8.
VLLM_VERSIONS = {"h100": "0.24.0", "h200": "0.24.0", "b200": "0.24.0", "a100": "0.14.0"}
SGLANG_VERSION = "0.5.14"  # whose latent attention was timed, and its Triton kernels on the H100
LATENT_GPUS = ("h100", "h200", "b200")
DROPPED_COLUMNS = {"framework", "version", "device", "op_name", "beam_width"}

WIDTHS = (1024, 2048, 3072, 4096, 6144, 8192, 10240, 12288, 16384)
# Powers of two, and one past each tile's edge.
TOKENS = (*(2**power for power in range(15)), 17, 33, 65, 129)
GEMM: Filter = {"gemm_dtype": ("bfloat16", "fp8"), "n": (*WIDTHS, 51200, 65536), "k": WIDTHS}
BLOCK_SCALED_GEMM: Filter = {
    "gemm_dtype": ("fp8_block",),
    "m": TOKENS,
    "n": (1024, 2048, 4096, 8192, 16384),
    "k": (1024, 2048, 4096, 8192),
}
GROUPED_HEADS = ((64, 8), (32, 8), (32, 4), (16, 4), (16, 2), (8, 2), (8, 1), (4, 1))
ATTENTION: Filter = {
    ("num_heads", "num_key_value_heads"): (*GROUPED_HEADS, (32, 32)),
    "head_dim": (128,),
}
GEMMA_HEADS: Filter = {
    "kernel_source": ("triton",),
    "kv_cache_dtype": ("bfloat16",),
    ("head_dim", "window_size"): ((256, 1024), (512, 0)),
}
LATENT_COLUMNS = (
    *("kernel_source", "batch_size", "isl", "num_heads", "tp_size"),
    *("mla_dtype", "kv_cache_dtype", "step", "latency"),
)
# By hidden size, expert width, experts a token and experts.
EXPERT_DTYPES = {
    (4096, 14336, 2, 8): ("bfloat16", "fp8"),  # Mixtral-8x7B
    (2048, 768, 8, 128): ("bfloat16", "fp8_block"),  # Qwen3-30B-A3B
    (4096, 1536, 8, 128): ("bfloat16", "fp8", "fp8_block"),  # Qwen3-235B-A22B
    (3072, 1536, 8, 256): ("fp8_block",),  # MiniMax-M2.5
    (7168, 2048, 8, 256): ("fp8_block",),  # DeepSeek-V3
}
EXPERTS: Filter = {
    ("hidden_size", "inter_size", "topk", "num_experts", "moe_dtype"): {
        (*shape, dtype) for shape, dtypes in EXPERT_DTYPES.items() for dtype in dtypes
    },
    ("moe_tp_size", "moe_ep_size"): ((1, 1), (2, 1), (4, 1), (8, 1), (1, 2), (1, 4), (1, 8)),
    "num_tokens": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192),
}


def table_path(gpu: str, name: str) -> str:
    return f"gpu/ops/aic_{gpu}_vllm{VLLM_VERSIONS[gpu]}_{name}.csv"


def sglang_table_path(gpu: str, name: str) -> str:
    return f"gpu/ops/aic_{gpu}_sglang{SGLANG_VERSION}_{name}.csv"


def _select(parquet: bytes, source: Source, keep: Filter, columns: Sequence[str] = ()) -> bytes:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install -e '.[data]'") from None

    table = ParquetFile(io.BytesIO(parquet)).read()
    require_columns(table.column_names, columns or ["latency"], source)
    for key, values in keep.items():
        names = [key] if isinstance(key, str) else key
        require_columns(table.column_names, names, source)
        cells = [table[name].to_pylist() for name in names]
        found = cells[0] if isinstance(key, str) else zip(*cells, strict=True)
        table = table.filter([value in values for value in found]) if len(table) else table
    rows = [row | {"latency": f"{row['latency']:.6g}"} for row in table.to_pylist()]
    usual = [name for name in table.column_names if name not in DROPPED_COLUMNS]
    return as_csv(columns or usual, rows)


def _recipes(gpu: str) -> Iterator[Recipe]:
    def subset(family: str, table: str, keep: Filter, suffix: str = "") -> Recipe:
        folder = f"systems/data/{gpu}_sxm/{family}/vllm/{VLLM_VERSIONS[gpu]}"
        source = aic_source(f"{folder}/{table}_perf.parquet")
        convert = partial(_select, source=source, keep=keep)
        return Recipe(table_path(gpu, table + suffix), (source,), convert)

    attention = ATTENTION if gpu == "a100" else {**ATTENTION, "window_size": (0,)}
    yield subset("attention", "context_attention", attention)
    yield subset("attention", "generation_attention", attention)
    yield subset("comm", "custom_allreduce", {})
    has_every_token_count = gpu in ("a100", "h100")
    yield subset("gemm", "gemm", GEMM if has_every_token_count else {**GEMM, "m": TOKENS})
    if gpu != "a100":
        yield subset("gemm", "gemm", BLOCK_SCALED_GEMM, suffix="_fp8_block")
        yield subset("moe", "moe", EXPERTS)


def _sglang_recipes(gpu: str) -> Iterator[Recipe]:
    def source_of(family: str, table: str) -> Source:
        folder = f"systems/data/{gpu}_sxm/{family}/sglang/{SGLANG_VERSION}"
        return aic_source(f"{folder}/{table}_perf.parquet")

    for phase in ("context", "generation"):
        source = source_of("mla", f"{phase}_mla")
        convert = partial(_select, source=source, keep={}, columns=LATENT_COLUMNS)
        yield Recipe(sglang_table_path(gpu, f"{phase}_mla"), (source,), convert)
        if gpu == "h100":
            source = source_of("attention", f"{phase}_attention")
            convert = partial(_select, source=source, keep=GEMMA_HEADS)
            yield Recipe(sglang_table_path(gpu, f"{phase}_attention_triton"), (source,), convert)


RECIPES = (
    *(recipe for gpu in VLLM_VERSIONS for recipe in _recipes(gpu)),
    *(recipe for gpu in LATENT_GPUS for recipe in _sglang_recipes(gpu)),
)
