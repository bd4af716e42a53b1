"""What a microbenchmark measures. The fields of `Entry` and `Rates` are keys of its JSON files."""

from typing import NamedTuple

from helpers.microbench import Ceilings

OURS = "batchline"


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
