"""The speed targets, judged from microbenchmark rows: kernel, problem, contestant and `microbench.rates`."""

from collections.abc import Iterator, Sequence
from typing import Any

from helpers.contestants import CPU_BASELINES
from helpers.findings import Finding

Row = dict[str, Any]


def judge(rows: Sequence[Row], on_gpu: bool) -> list[Finding]:
    """A target whose rows were not measured is left out."""
    return [
        Finding(name, value, least)
        for name, value, least in _figures(rows, on_gpu)
        if value is not None
    ]


def speed_over(peer: Row, own_ms: float) -> float:
    """Prefers our time as taken in turns with this peer."""
    return float(peer["ms"] / peer.get("batchline_ms", own_ms))


def _figures(rows: Sequence[Row], on_gpu: bool) -> Iterator[tuple[str, float | None, float]]:
    timed = {(row["kernel"], row["problem"], row["contestant"]): row for row in rows if "ms" in row}

    def ours(kernel: str, problem: str, figure: str) -> float | None:
        return timed.get((kernel, problem, "batchline"), {}).get(figure)

    def speedup(kernel: str, problem: str, *rivals: tuple[str, str]) -> float | None:
        theirs = [timed[key] for rival in rivals if (key := (kernel, *rival)) in timed]
        own = ours(kernel, problem, "ms")
        return min(speed_over(row, own) for row in theirs) if theirs and own else None

    if on_gpu:
        yield (
            "decode 64x8192, share of copy bandwidth",
            ours("paged_decode", "64x8192", "of_copy_ceiling"),
            0.9,
        )
        for problem in ("4x4096", "1x16384"):
            yield (
                f"prefill {problem} over flash SDPA",
                speedup("ragged_prefill", problem, (problem, "sdpa_flash")),
                1.25,
            )
            yield (
                f"prefill {problem}, TFLOP/s",
                ours("ragged_prefill", problem, "tflop_per_s"),
                450,
            )
        for kernel, problem in (("paged_decode", "64x8192"), ("chunked_prefill", "2048-over-8192")):
            yield (
                f"{kernel}, block size 16 over 256",
                speedup(kernel, problem, (f"{problem}-block256", "batchline")),
                1 / 1.1,
            )
        return
    baselines = (("64x1024", name) for name in CPU_BASELINES)
    yield (
        "decode 64x1024 over the better SDPA baseline",
        speedup("paged_decode", "64x1024", *baselines),
        4,
    )
    yield (
        "decode 64x1024, share of read bandwidth",
        ours("paged_decode", "64x1024", "of_read_ceiling"),
        0.5,
    )
    for kernel, problem, contestant in timed:
        if kernel.endswith("prefill") and contestant == "batchline":
            yield (
                f"{kernel} {problem} over per-sequence SDPA",
                speedup(kernel, problem, (problem, "sdpa_per_sequence")),
                1,
            )
