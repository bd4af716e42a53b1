"""Attention timings that others measured on an H100, in bfloat16."""

import csv
from pathlib import Path
from typing import NamedTuple

from batchline_kernels.verification.problems import Problem

# FlashAttention-3 on 32:8 heads of size 128, from aiconfigurator's tables for SGLang 0.5.14.
PREFILL_FLOPS_PER_S = {1024: 292e12, 4096: 542e12, 16384: 618e12}  # by the length of one prompt
DECODE_BYTES_PER_S = {1: 1.97e12, 16: 2.93e12, 64: 3.09e12}  # by sequences, of 8,192 keys
ELEMENT_BYTES = 2


class Shape(NamedTuple):
    """Sequences of one length: whole causal prompts, or one query each."""

    is_decode: bool
    dim: int
    window: int  # zero if there is none
    heads: int
    kv_heads: int
    seqs: int
    length: int

    @property
    def keys_seen(self) -> int:
        """Return how many keys a sequence's last query sees."""
        return min(self.length, self.window or self.length)

    def useful_flops(self) -> int:
        seen = self.keys_seen
        pairs = seen if self.is_decode else seen * self.length - seen * (seen - 1) // 2
        return 4 * pairs * self.seqs * self.heads * self.dim

    def minimum_bytes(self) -> int:
        """Return the bytes of the queries, the output, and each visible key and value."""
        queries, keys = (1, self.keys_seen) if self.is_decode else (self.length, self.length)
        vectors = 2 * self.seqs * (queries * self.heads + keys * self.kv_heads)
        return vectors * self.dim * ELEMENT_BYTES


class Timing(NamedTuple):
    shape: Shape
    seconds: float


def read_timings(data: Path, pattern: str) -> list[Timing]:
    """Read the bfloat16 rows of the public data's attention tables that match."""
    timings = []
    for path in sorted((data / "gpu/ops").glob(pattern)):
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                shape = Shape(
                    is_decode="generation" in path.name,
                    dim=int(row["head_dim"]),
                    window=int(row["window_size"]),
                    heads=int(row["num_heads"]),
                    kv_heads=int(row["num_key_value_heads"]),
                    seqs=int(row["batch_size"]),
                    length=int(row["isl"]) + int(row["step"]),
                )
                if row["kv_cache_dtype"] == "bfloat16":
                    timings.append(Timing(shape, float(row["latency"]) / 1000))
    return timings


def flash_attention_3(problem: Problem, data: Path) -> str:
    """Describe FlashAttention-3's published time on a problem, or say that there is none."""
    shape = _shape(problem)
    tables = dict(read_timings(data, "aic_h100_vllm*_attention.csv"))
    if shape in tables:
        return f"{1e6 * tables[shape]:.1f} us, measured on an H100 by aiconfigurator, in vLLM"
    if shape is None or (shape.dim, shape.window, shape.heads, shape.kv_heads) != (128, 0, 32, 8):
        return "no published time for this batch"
    if shape.is_decode and shape.length == 8192 and shape.seqs in DECODE_BYTES_PER_S:
        seconds = shape.minimum_bytes() / DECODE_BYTES_PER_S[shape.seqs]
    elif not shape.is_decode and shape.seqs == 1 and shape.length in PREFILL_FLOPS_PER_S:
        seconds = shape.useful_flops() / PREFILL_FLOPS_PER_S[shape.length]
    else:
        return "no published time for this batch"
    return (
        f"{1e6 * seconds:.0f} us, from the rate that aiconfigurator measured on an H100, in SGLang"
    )


def _shape(problem: Problem) -> Shape | None:
    settings = problem.settings
    is_decode = problem.kernel == "paged_decode"
    is_whole = is_decode or problem.q_lens in (None, problem.kv_lens)
    if len(set(problem.kv_lens)) > 1 or not is_whole:
        return None
    if settings.get("dtype") not in ("bfloat16", "float16"):  # which run at one speed
        return None
    return Shape(
        is_decode=is_decode,
        dim=settings["dim"],
        window=settings.get("window", 0),
        heads=settings["heads"],
        kv_heads=settings["kv_heads"],
        seqs=len(problem.kv_lens),
        length=problem.kv_lens[0],
    )
