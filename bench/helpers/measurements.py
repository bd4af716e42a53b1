"""What a microbenchmark measures. The fields of `Entry` and `Rates` are keys of its JSON files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from helpers.microbench import Ceilings

OURS = "batchline"
YOURS = "yours"  # the file that --backend names
PLAIN = "reference"  # the same operation in plain PyTorch
MIXED = "mixed_attention"  # as a kernel's name
OURS_SEPARATELY = "batchline_separate"  # a mixed step, with a kernel for each part
CASCADE = "cascade"  # as a kernel's name
PLAIN_DECODE = "batchline_decode"  # the same batch, with every sequence reading all its keys
CPU_BASELINES = ("sdpa_padded", "sdpa_per_sequence")
# Those two read the paged cache, as we do. The third is handed contiguous keys for free.
CPU_PEERS = (*CPU_BASELINES, "sdpa_contiguous")
GPU_PEERS = (
    "flash_attn_3",
    "flash_attn",
    "flashinfer",
    "vllm_triton",
    "torch_varlen",
    "sdpa_flash",
    "sdpa_cudnn",
    "flex_attention",
)


class Entry(NamedTuple):
    kernel: str
    problem: str
    contestant: str


class Rates(NamedTuple):
    ms: float
    tflop_per_s: float
    gb_per_s: float
    of_matmul_ceiling: float
    of_read_ceiling: float
    of_copy_ceiling: float


class Measurement(NamedTuple):
    entry: Entry
    rates: Rates
    batchline_ms: float | None = None  # for a peer: our time, as taken in turns with it


def measurement_entry(row: Mapping[str, object]) -> Entry:
    return Entry(str(row["kernel"]), str(row["problem"]), str(row["contestant"]))


def load_measurements(path: Path) -> list[Measurement]:
    """The rows of the GPU suite's microbenchmarks.json that have figures."""
    measurements = []
    for row in json.loads(path.read_bytes())["rows"]:
        if "error" not in row:
            found = Rates._make(row[field] for field in Rates._fields)
            measurements.append(Measurement(measurement_entry(row), found))
    return measurements


def rates(flops: float, moved_bytes: float, seconds: float, ceilings: Ceilings) -> Rates:
    flops_per_s = flops / seconds
    bytes_per_s = moved_bytes / seconds
    return Rates(
        ms=1000 * seconds,
        tflop_per_s=flops_per_s / 1e12,
        gb_per_s=bytes_per_s / 1e9,
        of_matmul_ceiling=flops_per_s / ceilings.flops_per_s,
        of_read_ceiling=bytes_per_s / ceilings.read_bytes_per_s,
        of_copy_ceiling=bytes_per_s / ceilings.copy_bytes_per_s,
    )
