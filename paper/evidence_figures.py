"""Figures about the kernels and the simulator."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from panels import OTHER_COLOURS, bars, grid
from study_tables import Row, findings, gpu_microbenchmarks, read

KERNELS = {"ragged_prefill": "prefill", "chunked_prefill": "chunk", "paged_decode": "decode"}


def _speedups(panel: Axes, rows: Sequence[Row], peers: Sequence[str], title: str) -> None:
    """Over the fastest of `peers`, on each kernel's first problem and on heavy-tailed lengths."""
    names, ratios, spread = [], [], []
    for kernel, short in KERNELS.items():
        timed = [row for row in rows if row["kernel"] == kernel and "ms" in row]
        for problem in (timed[0]["problem"], "heavy-tailed") if timed else ():
            by_name = {row["contestant"]: row for row in timed if row["problem"] == problem}
            if (ours := by_name.get("batchline")) and (
                rivals := [by_name[name] for name in peers if name in by_name]
            ):
                # Our time as taken in turns with that peer, where there is one.
                median = min(row["ms"] / row.get("batchline_ms", ours["ms"]) for row in rivals)
                slowest, fastest = (
                    median * ours["ms"] / ours.get(key, ours["ms"]) for key in ("max_ms", "min_ms")
                )
                names.append(f"{short}, {'ragged' if problem == 'heavy-tailed' else 'equal'}")
                ratios.append(median)
                spread.append((median - slowest, fastest - median))
    bars(panel, names, ratios, OTHER_COLOURS[0], "{:.1f}", np.array(spread).T)
    panel.axvline(1, color="k", linewidth=0.6)
    panel.set(xlabel="Speed / best peer's", title=title)


def kernels() -> Figure:
    gpu = gpu_microbenchmarks()
    figure, (error, traffic, cpu, *rest) = grid(1, 4 if gpu else 3)
    errors, dtypes = findings("kernel_errors"), ("float32", "float16", "bfloat16")
    for offset, name, colour in (
        (-0.2, "Triton", OTHER_COLOURS[0]),
        (0.2, "PyTorch", OTHER_COLOURS[2]),
    ):
        worst = [max(errors[f"{kernel} {dtype} {name}"] for kernel in KERNELS) for dtype in dtypes]
        error.bar(np.arange(3) + offset, worst, 0.4, color=colour, label=name, log=True)
    error.set_xticks(range(3), ("fp32", "fp16", "bf16"))
    error.set(ylabel="Largest absolute error", ylim=(1e-7, 1), title="Measured, interpreter")
    error.legend(loc="upper left")

    audit = findings("traffic_audit")
    groups = {
        "decode bytes": "decode, unsplit",
        "split decode bytes": "bytes moved",
        "prefill FLOPs": "FLOPs / useful",
    }
    excess = [
        100 * (max(value for name, value in audit.items() if mark in name) - 1)
        for mark in groups.values()
    ]
    bars(traffic, list(groups), excess, OTHER_COLOURS[0], "{:.1f}")
    traffic.set(xlabel="Above the minimum (%)", title="Counted, interpreter")
    _speedups(
        cpu, read("microbenchmarks"), ("sdpa_padded", "sdpa_per_sequence"), "Measured, CPU backend"
    )
    if gpu:
        _speedups(
            rest[0],
            gpu["rows"],
            ("flash_attn", "sdpa_flash", "sdpa_cudnn", "flex_attention"),
            f"Measured, {gpu['device']}",
        )
    return figure


def simulator() -> Figure:
    figure, (errors, waiting, pool) = grid(1, 3)
    for colour, engine in zip(OTHER_COLOURS, ("trtllm", "vllm", "sglang"), strict=False):
        rows = read("simulator_h100_points", engine=engine)
        errors.semilogx(
            [row["predicted_ms"] for row in rows],
            [100 * row["error"] for row in rows],
            ".",
            markersize=2,
            color=colour,
            label=engine,
        )
    errors.axhline(0, color="k", linewidth=0.6)
    errors.set(
        xlabel="Predicted TPOT or batch latency (ms)",
        ylabel="Error (%)",
        title="Held-out H100 measurements",
    )
    errors.legend(markerscale=3)
    series = read("simulator_rtx4090_series")
    for panel, name, label in (
        (waiting, "waiting", "Requests waiting"),
        (pool, "pool_percent", "KV pool in use (%)"),
    ):
        for origin, colour, dashes in (("real", "k", "-"), ("simulated", OTHER_COLOURS[0], "--")):
            panel.plot(
                [row["time_s"] for row in series],
                [row[f"{origin}_{name}"] for row in series],
                dashes,
                color=colour,
                label=origin,
            )
        panel.set(xlabel="Time (s)", ylabel=label, title="vLLM on an RTX 4090")
    pool.legend(loc="lower center")
    return figure
