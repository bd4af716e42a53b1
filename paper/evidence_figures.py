"""Figures about the kernels and the simulator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batchline_lab.results.replay_plot import ReplaySample, draw_replay
from benchmark_tables import (
    DTYPES,
    KERNELS,
    SKEWED_DECODES,
    Findings,
    LeftOutError,
    Timing,
    cpu_timings,
    gpu_timings,
    hot_loop,
)
from panels import GREEN, GREY, PURPLE, bars, grid, paired_bars
from study_tables import records

SHORT_NAMES = {"ragged_prefill": "prefill", "chunked_prefill": "chunk", "paged_decode": "decode"}
CPU_PEERS = ("sdpa_padded", "sdpa_per_sequence")
GPU_PEERS = (
    "flash_attn_3",
    "flash_attn",
    "flashinfer",
    "torch_varlen",
    "vllm_triton",
    "sdpa_flash",
    "sdpa_cudnn",
    "flex_attention",
)
# Each bar shows the worst of these findings of the traffic audit.
TRAFFIC_KEYS = {
    "decode bytes": ("decode_unsplit.bytes",),
    "split decode bytes": (
        "decode_32k.bytes",
        "decode_heavy_tailed.bytes",
        "decode_63_and_1.bytes",
        "decode_143_and_1.bytes",
    ),
    "prefill FLOPs": (
        "prefill_1000.flops",
        "prefill_1024.flops",
        "prefill_1025.flops",
        "prefill_4096.flops",
    ),
}
# Our loop, vLLM's for the same work, and the types.
LOOPS = {
    "prefill": ("ragged_prefill", "vllm_prefill", "bf16"),
    "chunk": ("chunked_prefill", "vllm_prefill", "bf16"),
    "decode": ("paged_decode", "vllm_decode", "bf16"),
    "FP8 decode": ("paged_decode", "vllm_decode", "fp16+fp8"),
}


class Speedup(NamedTuple):
    """Over the fastest peer, in our slowest, median and fastest round."""

    low: float
    median: float
    high: float


def without_a_gpu() -> Figure:
    figure, (loops, balance) = grid(1, 2)
    costs = {
        "Batchline": [hot_loop(ours, types).cost for ours, _, types in LOOPS.values()],
        "vLLM": [hot_loop(theirs, types).cost for _, theirs, types in LOOPS.values()],
    }
    paired_bars(loops, names=list(LOOPS), values=costs, pattern=",.0f")
    loops.set(xlabel="Instructions for equal work", title="Compiler evidence, sm_90")
    loops.legend(loc="lower right")
    ours = Findings("traffic_audit")
    theirs = Findings("traffic_audit_vllm")
    shares = {
        "Batchline": [100 * ours[f"decode_{batch}.balance"] for batch in SKEWED_DECODES],
        "vLLM": [100 * theirs[f"vllm.decode_{batch}.balance"] for batch in SKEWED_DECODES],
    }
    paired_bars(balance, names=list(SKEWED_DECODES.values()), values=shares, pattern=".0f")
    balance.set(xlabel="Balance of decode on 132 SMs (%)", title="Counted, interpreter")
    return figure


def _error_panel(panel: Axes) -> None:
    errors = Findings("kernel_errors")
    for key, label, colour, offset in (
        ("triton", "Triton", GREEN, -0.2),
        ("pytorch", "PyTorch", GREY, 0.2),
    ):
        worst = []
        for dtype in DTYPES:
            worst.append(max(errors[f"{kernel}.{dtype}.{key}"] for kernel in KERNELS))
        places = np.arange(len(DTYPES)) + offset
        panel.bar(places, worst, width=0.4, color=colour, label=label, log=True)
    panel.set_xticks(range(len(DTYPES)), ("fp32", "fp16", "bf16"))
    panel.set(ylabel="Largest absolute error", ylim=(1e-7, 1), title="Measured, interpreter")
    panel.legend(loc="upper left")


def _traffic_panel(panel: Axes) -> None:
    audit = Findings("traffic_audit")
    excess = []
    for keys in TRAFFIC_KEYS.values():
        worst = max(audit[key] for key in keys)
        excess.append(100 * (worst - 1))
    bars(panel, names=list(TRAFFIC_KEYS), values=excess, colours=GREEN, pattern=".1f")
    panel.set(xlabel="Above the minimum (%)", title="Counted, interpreter")


def _speedup(timings: Sequence[Timing], problem: str, peers: Sequence[str]) -> Speedup | None:
    by_name = {timing.contestant: timing for timing in timings if timing.problem == problem}
    ours = by_name.get("batchline")
    rivals = [by_name[name] for name in peers if name in by_name]
    if ours is None or not rivals:
        return None
    # Our time as taken in turns with that peer, where there is one.
    median = min(rival.ms / (rival.batchline_ms or ours.ms) for rival in rivals)
    fastest_ms, slowest_ms = ours.range_ms()
    return Speedup(
        low=median * ours.ms / slowest_ms,
        median=median,
        high=median * ours.ms / fastest_ms,
    )


def speedups_over(timings: Sequence[Timing], peers: Sequence[str]) -> dict[str, Speedup]:
    """On each kernel's first problem, whose lengths are equal, and on heavy-tailed lengths."""
    speedups = {}
    for kernel in KERNELS:
        own = [timing for timing in timings if timing.kernel == kernel]
        if not own:
            continue
        for lengths, problem in (("equal", own[0].problem), ("ragged", "heavy-tailed")):
            if speedup := _speedup(own, problem, peers):
                speedups[f"{SHORT_NAMES[kernel]}, {lengths}"] = speedup
    return speedups


def _speedup_panel(panel: Axes, timings: Sequence[Timing], peers: Sequence[str]) -> None:
    speedups = speedups_over(timings, peers)
    below = [speedup.median - speedup.low for speedup in speedups.values()]
    above = [speedup.high - speedup.median for speedup in speedups.values()]
    bars(
        panel,
        names=list(speedups),
        values=[speedup.median for speedup in speedups.values()],
        colours=GREEN,
        pattern=".1f",
        spread=np.array([below, above]),
    )
    panel.axvline(1, color="k", linewidth=0.6)
    panel.set_xlabel("Speed / best peer's")


def kernels() -> Figure:
    gpu = gpu_timings()
    figure, panels = grid(1, 4 if gpu else 3)
    _error_panel(panels[0])
    _traffic_panel(panels[1])
    _speedup_panel(panels[2], cpu_timings(), CPU_PEERS)
    panels[2].set_title("Measured, CPU backend")
    if gpu:
        _speedup_panel(panels[3], gpu.timings, GPU_PEERS)
        panels[3].set_title(f"Measured, {gpu.device}")
    return figure


def _left_out_panel(panel: Axes) -> None:
    errors = records("simulator_left_out_points", LeftOutError)
    left_out = [point for point in errors if point.left_out == "model"]
    for colour, engine in ((GREEN, "trtllm"), (PURPLE, "vllm"), (GREY, "sglang")):
        points = [point for point in left_out if point.engine == engine]
        panel.semilogx(
            [point.predicted_ms for point in points],
            [100 * point.error for point in points],
            ".",
            markersize=2,
            color=colour,
            label=engine,
        )
    panel.axhline(0, color="k", linewidth=0.6)
    panel.set(
        xlabel="Predicted TPOT or batch latency (ms)",
        ylabel="Error (%)",
        title="Each model left out of the fit",
    )
    panel.legend(markerscale=3)


def simulator() -> Figure:
    figure, (errors, waiting, pool) = grid(1, 3)
    _left_out_panel(errors)
    series = records("simulator_rtx4090_series", ReplaySample)
    draw_replay(series, waiting=waiting, pool=pool, simulated_colour=GREEN)
    for panel in (waiting, pool):
        panel.set_title("vLLM on an RTX 4090")
    pool.legend(loc="lower center")
    return figure
