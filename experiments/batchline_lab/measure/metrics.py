"""A run's metrics: first those of `vllm bench serve`, under its names, then our own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchline.checks import SettingError
from batchline_lab.measure.replay import Run
from batchline_lab.sweep.settings import Limits

Metrics = dict[str, Any]
LATENCIES = ("ttft", "tpot", "itl", "e2el")
STANDARD_METRICS = (
    *("completed", "failed", "duration", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "output_throughput", "request_goodput"),
    *(f"{statistic}_{name}_ms" for name in LATENCIES for statistic in ("mean", "median", "p99")),
)
SPREAD_OF = ("capacity_rps", *STANDARD_METRICS[5:])


def _percentile(values: NDArray[Any], percent: float) -> float:
    return float(np.percentile(values, percent)) if len(values) else math.nan


def measure(run: Run, limits: Limits, max_num_seqs: int) -> Metrics:
    done = ~np.isnan(run.requests["e2el_ms"])
    if not done.any():
        raise SettingError(f"no request of the workload completed: {run.requests['error'][0]}")
    requests = {name: column[done] for name, column in run.requests.items()}
    duration = float((requests["arrival_s"] + requests["e2el_ms"] / 1000).max())
    tpot = requests["tpot_ms"]
    samples = {
        "ttft": requests["ttft_ms"],
        "tpot": tpot[~np.isnan(tpot)],
        "itl": run.gaps_ms,
        "e2el": requests["e2el_ms"],
    }
    good = np.ones(done.sum(), bool)
    for name, limit in limits.stated().items():
        good &= ~(
            requests["max_itl_ms" if name == "itl" else f"{name}_ms"] > limit
        )  # NaN: it has no gap

    metrics: Metrics = {
        "completed": int(done.sum()),
        "failed": int((~done).sum()),
        "duration": duration,
        "total_input_tokens": int(requests["input_tokens"].sum()),
        "total_output_tokens": int(requests["output_tokens"].sum()),
        "request_throughput": int(done.sum()) / duration,
        "output_throughput": int(requests["output_tokens"].sum()) / duration,
        "request_goodput": int(good.sum()) / duration,
    }
    for name, values in samples.items():
        metrics[f"mean_{name}_ms"] = float(values.mean()) if len(values) else math.nan
        metrics[f"median_{name}_ms"], metrics[f"p99_{name}_ms"] = (
            _percentile(values, 50),
            _percentile(values, 99),
        )
    over = [
        _percentile(samples[name], limits.percentile) > limit
        for name, limit in limits.stated().items()
    ]
    metrics["meets_slo"] = not any(over) and metrics["failed"] == run.unservable
    metrics["unservable"] = run.unservable
    metrics["median_queue_ms"] = _percentile(requests["queue_ms"], 50)
    return metrics | _step_metrics(run, duration, max_num_seqs, metrics["total_input_tokens"])


def _step_metrics(run: Run, duration: float, max_num_seqs: int, input_tokens: int) -> Metrics:
    steps = run.steps
    seconds, sampled = steps["model_s"] + steps["scheduler_s"], int(steps["sampled_tokens"].sum())
    totals = (
        "useful_tokens",
        "padded_tokens",
        "recomputed_tokens",
        "preemptions",
        "prefix_hit_tokens",
    )
    return {
        "steps": len(seconds),
        "slot_occupancy": float(
            ((steps["running"] - steps["riding"]) * seconds).sum() / (duration * max_num_seqs)
        ),
        "slot_efficiency": sampled / (sampled + int(steps["riding"].sum())),
        "live_kv_share": float(
            np.average(steps["live_kv_share"], weights=seconds * steps["blocks_in_use"])
        ),
        "peak_running": int(steps["running"].max()),
        "peak_blocks": int(steps["blocks_in_use"].max()),
        **{name: int(steps[name].sum()) for name in totals},
        "prefix_hit_rate": int(steps["prefix_hit_tokens"].sum()) / input_tokens,
        "scheduler_s": float(steps["scheduler_s"].sum()),
        "model_s": float(steps["model_s"].sum()),
        "peak_activation_bytes": float(steps["peak_activation_bytes"].max()),
    }


def combine(repeats: Sequence[Metrics]) -> Metrics:
    """Means, with `_std` (the sample standard deviation) where there are several. Every repeat must meet the limits."""
    combined: Metrics = {}
    for name in repeats[0]:
        values = [repeat[name] for repeat in repeats]
        if isinstance(values[0], bool):
            combined[name] = all(values)
        else:
            combined[name] = values[0] if len(set(values)) == 1 else float(np.mean(values))
    for name in SPREAD_OF if len(repeats) > 1 else ():
        if name in combined:
            combined[f"{name}_std"] = float(np.std([repeat[name] for repeat in repeats], ddof=1))
    return combined
