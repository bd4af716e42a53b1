"""The simulator's errors against real measurements, and its own speed. Exits non-zero if a target is missed."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from batchline.clock import WallClock
from batchline.config import EngineConfig
from batchline.engine import Engine
from batchline.scheduling import make_scheduler
from batchline.simulation.cost_model import CostModel
from batchline.simulation.executor import simulated_engine
from batchline.simulation.hardware import load_hardware, load_overhead
from batchline.spec.shape import load_shape
from batchline_lab.measure.metrics import measure
from batchline_lab.measure.replay import replay
from batchline_lab.results.store import write_rows
from batchline_lab.sweep.settings import Limits, WorkloadSettings
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.traces import read_trace
from helpers import end_to_end, rtx4090_replay
from helpers.findings import Finding, report

# Calibration times single synthetic steps, so it has seen none of these schedules.
LOCAL_SETTINGS: list[dict[str, Any]] = [
    {"max_num_seqs": 3, "chunk_size": 128},
    {"max_num_seqs": 8, "chunk_size": 40},
    {"max_num_seqs": 16, "chunk_size": 512},
    {"max_num_seqs": 8, "chunk_size": 256, "policy": "static"},
]
LOCAL_ROUNDS = 8
SERIES_SECONDS = 4


def h100(data: Path, out: Path) -> Iterator[Finding]:
    rows = [row for row in end_to_end.read_points(data) if not end_to_end.is_for_fitting(row)]
    predictions = end_to_end.predict_all(
        rows, [load_overhead(row["engine"], load_hardware("h100")) for row in rows]
    )
    table: list[dict[str, Any]] = [
        {
            "metric": "TPOT" if row["load"] == "closed_loop" else "batch latency",
            "engine": row["engine"],
            "predicted_ms": float(f"{predicted.latency_ms:.3g}"),
            "error": round(predicted.latency_ms / end_to_end.measured_latency_ms(row) - 1, 3),
            "ttft_error": round(predicted.ttft_ms / float(row["ttft_ms"]) - 1, 3)
            if row["ttft_ms"]
            else None,
        }
        for row, predicted in zip(rows, predictions, strict=True)
    ]
    write_rows(out / "simulator_h100_points.csv", table)
    groups = {
        name: [row["error"] for row in table if row["metric"] == name]
        for name in ("TPOT", "batch latency")
    }
    groups["both"] = [row["error"] for row in table]
    groups["TTFT"] = [row["ttft_error"] for row in table if row["ttft_error"] is not None]
    for name, errors in groups.items():
        yield Finding(f"{name}: held-out rows", len(errors))
        for percentile, target in ((50, 8), (90, 25)):
            value = 100 * float(np.percentile(np.abs(errors), percentile))
            yield Finding(
                f"{name}: P{percentile} error %", value, most=None if name == "TTFT" else target
            )


def rtx4090(data: Path, out: Path) -> Iterator[Finding]:
    card = load_hardware("rtx4090")
    comparison = rtx4090_replay.compare(data, card, load_overhead("vllm", card))
    with_overhead = rtx4090_replay.compare(data, card, load_overhead("vllm", load_hardware("h100")))
    for name, target in (("tpot", 5), ("ttft", 15)):
        real, simulated = comparison.means[name]
        yield Finding(f"mean {name.upper()} error %", 100 * (simulated / real - 1), -target, target)
        yield Finding(
            f"mean {name.upper()} error %, with the H100's vLLM overhead",
            100 * (with_overhead.means[name][1] / real - 1),
        )
    windows = [
        comparison.series[at : at + SERIES_SECONDS]
        for at in range(0, len(comparison.series), SERIES_SECONDS)
    ]
    series = [
        {name: round(statistics.fmean(row[name] for row in window), 1) for name in window[0]}
        for window in windows
    ]
    write_rows(out / "simulator_rtx4090_series.csv", series)
    figure = Figure((9, 3), layout="constrained")
    for panel, name in zip(figure.subplots(1, 2), ("waiting", "pool_percent"), strict=True):
        rtx4090_replay.draw(panel, series, name)
    figure.savefig(out / "simulator_rtx4090.png", dpi=120)


def local(_: Path, out: Path) -> Iterator[Finding]:
    from helpers.local_profile import Calibration  # torch

    calibration = Calibration("HuggingFaceTB/SmolLM2-135M-Instruct")
    executor, shape = calibration.executor, calibration.executor.shape
    items = build_workload(
        WorkloadSettings(name="heavy_tail", num_requests=16, input_len=64, output_len=16),
        0,
        shape.vocab,
    )
    configs = [EngineConfig(num_blocks=256, **settings) for settings in LOCAL_SETTINGS]

    def duration(engine: Engine) -> float:
        return float(measure(replay(engine, items, shape.vocab), Limits(), 1)["duration"])

    real: list[list[float]] = [[] for _ in configs]
    for _round in range(
        LOCAL_ROUNDS
    ):  # interleaved, because a shared machine's speed drifts by the minute
        for config, durations in zip(configs, real, strict=True):
            calibration.time_round()
            durations.append(
                duration(Engine(make_scheduler(config, 256, shape.context), executor, WallClock()))
            )
    profile = calibration.fit()
    for settings, config, durations in zip(LOCAL_SETTINGS, configs, real, strict=True):
        predicted = duration(
            simulated_engine(config, CostModel(shape, profile, profile.overheads["vllm"]))
        )
        name = " ".join(f"{key}={value}" for key, value in settings.items())
        yield Finding(
            f"throughput error %, {name}",
            100 * (statistics.fmean(durations) / predicted - 1),
            -10,
            10,
        )


def _simulate_azure(data: Path, count: int | None) -> tuple[float, float, float]:
    """Seconds taken, seconds simulated, and peak GB."""
    start, shape, card = (
        time.perf_counter(),
        load_shape("meta-llama/Llama-3.1-8B", True),
        load_hardware("h100"),
    )
    trace = read_trace(data / "traces/AzureLLMInferenceTrace_conv.csv", count)
    engine = simulated_engine(
        EngineConfig(chunk_size=2048, max_num_seqs=256),
        CostModel(shape, card, load_overhead("vllm", card)),
    )
    run = replay(
        engine, build_workload(WorkloadSettings(name="trace"), 0, shape.vocab, trace), shape.vocab
    )
    simulated = measure(run, Limits(), 256)["duration"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return time.perf_counter() - start, simulated, peak / 1e9


def speed(data: Path, _: Path) -> Iterator[Finding]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        (tenth, _simulated, _peak), (seconds, simulated, peak) = process.map(
            _simulate_azure, [data] * 2, [1937, None]
        )
    yield Finding("Azure trace: times real time", simulated / seconds, least=50)
    yield Finding("Azure trace: peak GB", peak, most=2)
    yield Finding("Azure trace: time for all of it over its first tenth", seconds / tenth, most=13)


def main() -> int:
    parts = {part.__name__: part for part in (speed, h100, rtx4090, local)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("BATCHLINE_DATA", "../shared/data"),
        help="see docs/data.md",
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/validation"))
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    if options.only != ["local"] and not (options.data / "gpu").is_dir():
        parser.error(
            f"--data {options.data} has no gpu folder: see docs/data.md, or run --only local"
        )
    options.out.mkdir(parents=True, exist_ok=True)
    missed = 0
    for name in options.only:
        print(f"== {name}", flush=True)
        missed |= report(
            parts[name](options.data, options.out), options.out / f"simulator_{name}.csv"
        )
    return missed


if __name__ == "__main__":
    sys.exit(main())
