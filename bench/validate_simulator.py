"""The simulator's errors against real measurements, and its own speed.

Exits non-zero if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from matplotlib.figure import Figure

from batchline.clock import WallClock
from batchline.config import EngineConfig
from batchline.engine import Engine
from batchline.scheduling import make_scheduler
from batchline.spec.loading import load_spec
from batchline_lab.measure.metrics import Limits, measure
from batchline_lab.measure.replay import replay
from batchline_lab.results.files import write_csv
from batchline_lab.results.replay_plot import ReplaySample, draw_replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import ENGINES, Paging, load_hardware, load_overhead
from batchline_lab.workloads.build import Item, build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import read_trace
from helpers import rtx4090_replay, sweep_check
from helpers.block_size_sweep import Change, read_changes
from helpers.data_sheets import REFERENCE_CARDS
from helpers.findings import Finding, report
from helpers.left_out import LeftOutError, errors_under, left_out_errors, percentiles
from helpers.overhead_fit import OverheadFit
from helpers.peak_memory import peak_gb
from helpers.rtx4090_replay import Comparison
from helpers.scheduled_runs import Prediction, schedule_runs


class Schedule(TypedDict, total=False):
    max_num_seqs: int
    chunk_size: int
    policy: str


class TraceCost(NamedTuple):
    seconds_taken: float
    seconds_simulated: float
    peak_gb: float


SCHEMES = {
    "model": "model left out",
    "card": "card left out",
    "data_sheet": "card from its data sheet",
    "nothing": "the fit itself",
}
# Calibration times single synthetic steps, so it has seen none of these schedules.
LOCAL_SCHEDULES = {
    "few_slots": Schedule(max_num_seqs=3, chunk_size=128),
    "small_chunks": Schedule(max_num_seqs=8, chunk_size=40),
    "many_slots": Schedule(max_num_seqs=16, chunk_size=512),
    "static": Schedule(max_num_seqs=8, chunk_size=256, policy="static"),
}
LOCAL_BLOCKS = 256
LOCAL_ROUNDS = 8
SERIES_SECONDS = 4
TENTH_OF_AZURE = 1937  # requests


def _duration(engine: Engine, items: Sequence[Item], vocab: int) -> float:
    """Seconds on the engine's clock to serve the items."""
    run = replay(engine=engine, items=items, vocab=vocab)
    metrics = measure(run=run, limits=Limits(), max_num_seqs=1)  # no duration depends on the slots
    return float(metrics["duration"])


def _error_findings(
    name: str,
    key: str,
    errors: Sequence[float],
    median: float | None = None,
    p90: float | None = None,
) -> Iterator[Finding]:
    found = percentiles(errors)
    yield Finding(f"{name}: runs", found.runs, key=f"{key}.count")
    yield Finding(f"{name}: P50 error %", 100 * found.median, most=median, key=f"{key}.p50_error")
    yield Finding(f"{name}: P90 error %", 100 * found.p90, most=p90, key=f"{key}.p90_error")


def left_out_findings(errors: Sequence[LeftOutError]) -> Iterator[Finding]:
    for scheme in sorted({error.left_out for error in errors}, key=list(SCHEMES).index):
        title = SCHEMES[scheme]
        own = [error for error in errors if error.left_out == scheme]
        tpot = [error.error for error in own if error.metric == "TPOT"]
        known = [error.error for error in own if error.known_protocol]
        ttft = [error.ttft_error for error in own if error.ttft_error is not None]
        batch = [error.error for error in own if error.metric == "batch latency"]
        is_judged = scheme in ("model", "card")
        tpot_targets = (8, 20) if is_judged else ()
        ttft_targets = (20,) if is_judged else ()
        yield from _error_findings(f"{title}, TPOT", f"{scheme}.tpot", tpot, *tpot_targets)
        yield from _error_findings(
            f"{title}, known protocol, TPOT", f"{scheme}.known_tpot", known, *tpot_targets
        )
        yield from _error_findings(
            f"{title}, known protocol, TTFT", f"{scheme}.ttft", ttft, *ttft_targets
        )
        yield from _error_findings(f"{title}, batch latency", f"{scheme}.batch_latency", batch)


def sweep_findings(quick_and_swept: Sequence[tuple[Prediction, Prediction]]) -> Iterator[Finding]:
    quick, swept = np.array(quick_and_swept).transpose(1, 2, 0)
    latency, ttft = 100 * np.abs(quick / swept - 1).max(axis=1)
    yield Finding("runs repeated with the sweep command", len(quick_and_swept), key="swept.count")
    yield Finding("  worst difference in latency %", latency, most=0.5, key="swept.latency")
    yield Finding("  worst difference in TTFT %", ttft, most=1, key="swept.ttft")


def block_size_findings(changes: Sequence[Change], paging: Paging) -> Iterator[Finding]:
    """In sample: there is no second sweep to test on."""
    for key, name, own in (("without", "without it", Paging()), ("with", "with it", paging)):
        misses = [abs(change.predicted(own) - change.measured) for change in changes]
        yield Finding(
            name=f"A100, the cost of block_size: mean error in the change of latency %, {name}",
            value=100 * statistics.fmean(misses),
            key=f"block_size.{key}",
        )


def left_out(data: Path, out: Path) -> Iterator[Finding]:
    runs = schedule_runs(data)
    errors = left_out_errors(runs, OverheadFit(runs))
    write_csv(out / "simulator_left_out_points.csv", header=LeftOutError._fields, rows=errors)
    cards = {card: load_hardware(card) for card in REFERENCE_CARDS}
    overheads = {engine: load_overhead(engine, cards["h100"]) for engine in ENGINES}
    yield from left_out_findings(errors + errors_under("nothing", runs, cards, overheads))

    pairs = []
    for scheduled in schedule_runs(data, sweep_check.sample([run.published for run in runs])):
        run = scheduled.published
        quick = scheduled.predict(scheduled.costs(cards[run.card], overheads[run.engine]))
        pairs.append((quick, sweep_check.swept(run, data)))
    yield from sweep_findings(pairs)
    yield from block_size_findings(read_changes(data), load_hardware("a100").paging or Paging())


def _smoothed(series: Sequence[ReplaySample]) -> list[ReplaySample]:
    smoothed = []
    for start in range(0, len(series), SERIES_SECONDS):
        window = series[start : start + SERIES_SECONDS]
        means = [round(statistics.fmean(field), 1) for field in zip(*window, strict=True)]
        smoothed.append(ReplaySample._make(means))
    return smoothed


def _plot_replay(series: Sequence[ReplaySample], path: Path) -> None:
    figure = Figure((9, 3), layout="constrained")
    waiting, pool = figure.subplots(1, 2)
    draw_replay(series, waiting=waiting, pool=pool, simulated_colour="C2")
    waiting.legend(loc="lower center")
    pool.legend(loc="lower center")
    figure.savefig(path, dpi=120)


def rtx4090_findings(own: Comparison) -> Iterator[Finding]:
    for metric, target in (("tpot", 5), ("ttft", 15)):
        yield Finding(
            name=f"mean {metric.upper()} error %",
            value=own.means[metric].error_percent(),
            least=-target,
            most=target,
            key=f"{metric}.error",
        )


def rtx4090(data: Path, out: Path) -> Iterator[Finding]:
    card = load_hardware("rtx4090")
    own = rtx4090_replay.compare(data, card, load_overhead("vllm", card))
    series = _smoothed(own.series)
    write_csv(out / "simulator_rtx4090_series.csv", header=ReplaySample._fields, rows=series)
    _plot_replay(series, out / "simulator_rtx4090.png")
    return rtx4090_findings(own)


def local_findings(real_over_predicted: Mapping[str, float]) -> Iterator[Finding]:
    """Takes the ratio of durations for each of the local schedules."""
    for key, schedule in LOCAL_SCHEDULES.items():
        settings = " ".join(f"{name}={value}" for name, value in schedule.items())
        yield Finding(
            name=f"throughput error %, {settings}",
            value=100 * (real_over_predicted[key] - 1),
            least=-10,
            most=10,
            key=f"{key}.error",
        )


def local(_data: Path, _out: Path) -> Iterator[Finding]:
    from helpers.local_profile import Calibration  # torch

    calibration = Calibration("HuggingFaceTB/SmolLM2-135M-Instruct")
    spec = calibration.executor.spec
    workload = WorkloadSettings(name="heavy_tail", num_requests=16, input_len=64, output_len=16)
    items = build_workload(settings=workload, seed=0, vocab=spec.vocab)
    configs = {
        key: EngineConfig(num_blocks=LOCAL_BLOCKS, **schedule)
        for key, schedule in LOCAL_SCHEDULES.items()
    }

    real: dict[str, list[float]] = {key: [] for key in configs}
    # Interleaved, because a shared machine's speed drifts by the minute.
    for _ in range(LOCAL_ROUNDS):
        for key, config in configs.items():
            calibration.time_round()
            scheduler = make_scheduler(
                config=config,
                num_blocks=LOCAL_BLOCKS,
                max_model_len=spec.context,
            )
            engine = Engine(scheduler=scheduler, executor=calibration.executor, clock=WallClock())
            real[key].append(_duration(engine, items, spec.vocab))

    profile = calibration.fit()
    costs = CostModel(spec=spec, hardware=profile, overhead=profile.overheads["vllm"])
    ratios = {}
    for key, config in configs.items():
        engine = simulated_engine(config=config, costs=costs)
        ratios[key] = statistics.fmean(real[key]) / _duration(engine, items, spec.vocab)
    return local_findings(ratios)


def _simulate_azure(data: Path, num_requests: int | None) -> TraceCost:
    start = time.perf_counter()
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    card = load_hardware("h100")
    trace = read_trace(data / "traces/AzureLLMInferenceTrace_conv.csv", num_requests=num_requests)
    items = build_workload(
        settings=WorkloadSettings(name="trace"),
        seed=0,
        vocab=spec.vocab,
        trace=trace,
    )
    engine = simulated_engine(
        config=EngineConfig(chunk_size=2048, max_num_seqs=256),
        costs=CostModel(spec=spec, hardware=card, overhead=load_overhead("vllm", card)),
    )
    simulated = _duration(engine, items, spec.vocab)
    return TraceCost(
        seconds_taken=time.perf_counter() - start,
        seconds_simulated=simulated,
        peak_gb=peak_gb(),
    )


def speed_findings(tenth: TraceCost, whole: TraceCost) -> Iterator[Finding]:
    yield Finding(
        name="Azure trace: times real time",
        value=whole.seconds_simulated / whole.seconds_taken,
        least=300,
        key="times_real_time",
    )
    yield Finding("Azure trace: peak GB", whole.peak_gb, most=2, key="peak_gb")
    yield Finding(
        name="Azure trace: time for all of it over its first tenth",
        value=whole.seconds_taken / tenth.seconds_taken,
        most=13,
        key="whole_over_tenth",
    )


def speed(data: Path, _out: Path) -> Iterator[Finding]:
    # In a fresh process, so that the peak memory is the simulator's own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        tenth = process.submit(_simulate_azure, data, TENTH_OF_AZURE).result()
        whole = process.submit(_simulate_azure, data, None).result()
    return speed_findings(tenth, whole)


def main() -> int:
    parts = {part.__name__: part for part in (speed, left_out, rtx4090, local)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("BATCHLINE_DATA", "../shared/data"),
        help="see docs/data.md",
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/validation"))
    parser.add_argument(
        "--only",
        nargs="+",
        type=lambda name: "left_out" if name == "h100" else name,  # its released name
        choices=list(parts),
        default=list(parts),
    )
    options = parser.parse_args()
    if options.only != ["local"] and not (options.data / "gpu").is_dir():
        parser.error(
            f"--data {options.data} has no gpu folder: see docs/data.md, or run --only local"
        )
    options.out.mkdir(parents=True, exist_ok=True)
    missed = 0
    for name in options.only:
        print(f"== {name}", flush=True)
        findings = parts[name](options.data, options.out)
        missed |= report(findings, options.out / f"simulator_{name}.csv")
    return missed


if __name__ == "__main__":
    sys.exit(main())
