"""How the plots and the HTML report name, choose and write a metric."""

from collections.abc import Sequence

from batchline_lab.results.answers import merit
from batchline_lab.results.numbers import rounded
from batchline_lab.results.point_result import PointResult

LABELS = {
    "capacity_rps_per_gpu": "Capacity per GPU (requests/s)",
    "capacity_rps": "Capacity (requests/s)",
    "output_throughput_per_gpu": "Output tokens/s per GPU",
    "output_throughput": "Output tokens/s",
    "request_goodput": "Goodput (requests/s)",
    "median_ttft_ms": "Median TTFT (ms)",
    "p99_ttft_ms": "P99 TTFT (ms)",
    "median_tpot_ms": "Median TPOT (ms)",
    "p99_itl_ms": "P99 ITL (ms)",
    "p99_e2el_ms": "P99 end-to-end latency (ms)",
    "prefix_hit_rate": "Prefix hit rate",
    "preemptions": "Preemptions",
}


def gain_of(results: Sequence[PointResult]) -> str:
    """The metric that is traded against latency; per GPU where the number of GPUs varies."""
    gain = merit(results)
    sizes = {repr(result.settings.get("tensor_parallel")) for result in results}
    per_gpu = f"{gain}_per_gpu"
    if len(sizes) > 1 and all(result.metrics.get(per_gpu) is not None for result in results):
        return per_gpu
    return gain


def interval_text(result: PointResult, metric: str) -> str:
    interval = result.interval(metric)
    return "" if interval is None else " to ".join(map(rounded, interval))


def printable(text: str) -> str:
    """A path may hold bytes that are not UTF-8, and so cannot be written."""
    return text.encode(errors="backslashreplace").decode()


def clip(text: str, most: int) -> str:
    """Cut in the middle, since a path differs at its end."""
    if len(text) <= most:
        return text
    head = most // 3
    return f"{text[:head]}…{text[head + 1 - most :]}"
