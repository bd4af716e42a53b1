"""Checks the simulator by whole runs: a recorded one, published ones, and a long trace."""

import csv
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from matplotlib.figure import Figure
from pydantic import AliasPath, BaseModel, Field

from batchline.config import EngineConfig
from batchline.engine import Engine
from batchline.spec.loading import load_spec
from batchline_lab import cli
from batchline_lab.measure.metrics import Limits, measure
from batchline_lab.measure.replay import Run, replay
from batchline_lab.results.plots.timelines import ReplaySample, draw_replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.fitting.published_runs import Prediction, PublishedRun
from batchline_lab.simulation.hardware import load_hardware, load_overhead
from batchline_lab.simulation.public_data.sources import RTX4090_FOLDER, read_records
from batchline_lab.workloads.build import Item, build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import read_trace

SERIES_SECONDS = 4  # of the RTX 4090's samples, averaged for the plot
MAX_SPANS = 400_000  # of a run that is quick to sweep
QUIET_SIMULATION = "study=single executor=sim workload=fixed wandb.mode=disabled plots=false"


class VllmSetup(BaseModel):
    """This is the recorded run's meta.json, under the names of our own settings."""

    model: str
    block_size: int = Field(validation_alias=AliasPath("kv_cache", "block_size"))
    num_blocks: int = Field(validation_alias=AliasPath("kv_cache", "num_gpu_blocks"))
    prefix_caching: bool = Field(validation_alias=AliasPath("kv_cache", "enable_prefix_caching"))
    chunk_size: int = Field(validation_alias=AliasPath("engine_kwargs", "max_num_batched_tokens"))
    max_num_seqs: int = Field(validation_alias=AliasPath("engine_kwargs", "max_num_seqs"))


class VllmRequest(BaseModel):
    """This is a line of requests.jsonl, without `arrival_time`, which is on another clock."""

    input_toks: int
    output_toks: int
    queued_ts: float
    first_token_ts: float
    last_token_ts: float

    def ttft_s(self) -> float:
        return self.first_token_ts - self.queued_ts

    def tpot_s(self) -> float:
        return (self.last_token_ts - self.first_token_ts) / (self.output_toks - 1)


class VllmSample(BaseModel):
    """This is a row of timeseries.csv."""

    t: float
    waiting: float
    kv_cache_pct: float


class Means(NamedTuple):
    real_ms: float
    simulated_ms: float


class Comparison(NamedTuple):
    means: dict[str, Means]  # of tpot and ttft
    series: list[ReplaySample]


def _beside_simulated(real: VllmSample, run: Run, num_blocks: int) -> ReplaySample:
    starts = run.steps["start_s"]
    waiting = 0.0
    blocks = 0.0
    if real.t <= starts[-1]:
        step = starts.searchsorted(real.t) - 1
        waiting = float(run.steps["waiting"][step])
        blocks = float(run.steps["blocks_in_use"][step])
    return ReplaySample(
        time_s=real.t,
        real_waiting=real.waiting,
        simulated_waiting=waiting,
        real_pool_percent=round(real.kv_cache_pct, 1),
        simulated_pool_percent=round(100 * blocks / num_blocks, 1),
    )


def compare_rtx4090(data: Path) -> Comparison:
    """Replay a real vLLM run on an RTX 4090, which fills its KV pool and which no fit sees."""
    folder = data / RTX4090_FOLDER
    setup = VllmSetup.model_validate_json((folder / "meta.json").read_bytes())
    lines = (folder / "requests.jsonl").read_text().splitlines()
    requests = [VllmRequest.model_validate_json(line) for line in lines]
    requests.sort(key=lambda request: request.queued_ts)
    config = EngineConfig(**setup.model_dump(exclude={"model"}), overlap=True)  # its default
    # The prompts are unknown, so each is distinct: only a preempted request finds cached blocks.
    items = [
        Item(each.queued_ts - requests[0].queued_ts, [index] * each.input_toks, each.output_toks)
        for index, each in enumerate(requests)
    ]
    costs = _vllm_costs(setup.model, "rtx4090")
    run = replay(simulated_engine(config, costs), items, costs.spec.vocab)

    means = {
        metric: Means(1000 * fmean(map(real_s, requests)), fmean(run.requests[f"{metric}_ms"]))
        for metric, real_s in (("tpot", VllmRequest.tpot_s), ("ttft", VllmRequest.ttft_s))
    }
    samples = read_records(folder / "timeseries.csv", VllmSample)
    series = [_beside_simulated(sample, run, setup.num_blocks) for sample in samples]
    return Comparison(means, _smoothed(series))


def _smoothed(series: Sequence[ReplaySample]) -> list[ReplaySample]:
    smoothed = []
    for start in range(0, len(series), SERIES_SECONDS):
        window = series[start : start + SERIES_SECONDS]
        means = [round(fmean(field), 1) for field in zip(*window, strict=True)]
        smoothed.append(ReplaySample._make(means))
    return smoothed


def plot_series(series: Sequence[ReplaySample], path: Path) -> None:
    figure = Figure((9, 3), layout="constrained")
    waiting, pool = figure.subplots(1, 2)
    draw_replay(series, waiting=waiting, pool=pool, simulated_colour="C2")
    waiting.legend(loc="lower center")
    pool.legend(loc="lower center")
    figure.savefig(path, dpi=120)


def simulate_azure(data: Path, num_requests: int | None) -> float:
    """Return the simulated seconds of the Azure trace's first requests, for an 8B on an H100."""
    costs = _vllm_costs("meta-llama/Llama-3.1-8B", "h100")
    trace = read_trace(data / "traces/AzureLLMInferenceTrace_conv.csv", num_requests=num_requests)
    workload = WorkloadSettings(name="trace")
    items = build_workload(workload, seed=0, vocab=costs.spec.vocab, trace=trace)
    engine = simulated_engine(EngineConfig(chunk_size=2048, max_num_seqs=256), costs)
    return seconds_to_serve(engine, items, costs.spec.vocab)


def seconds_to_serve(engine: Engine, items: Sequence[Item], vocab: int) -> float:
    run = replay(engine, items, vocab)
    metrics = measure(run, limits=Limits(), max_num_seqs=1)  # no duration depends on the slots
    return float(metrics["duration"])


def _vllm_costs(model: str, gpu: str) -> CostModel:
    hardware = load_hardware(gpu)
    spec = load_spec(model, prefer_built_in=True)
    return CostModel(spec, hardware, load_overhead("vllm", hardware))


def quick_sample(runs: Sequence[PublishedRun]) -> list[PublishedRun]:
    """Return the busiest run that is quick to sweep, for each GPU, model, engine and load."""
    quick = [run for run in runs if (run.workload().num_requests or 0) * run.output_len < MAX_SPANS]
    quick.sort(key=lambda run: (run.concurrency, run.input_len, -run.output_len))
    busiest = {(run.hardware, run.known_model, run.engine, run.load): run for run in quick}
    return list(busiest.values())


def swept(run: PublishedRun, data: Path) -> Prediction:
    """Repeat a published run with the sweep command, to check the pricing of steps by kind."""
    config = run.engine_config()
    workload = run.workload()
    settings = {
        "hardware": run.hardware,
        "model.path": f"'{run.model_path(data.resolve())}'",
        "engine_profile": run.engine,
        "tensor_parallel": run.tp,
        "weight_dtype": run.weight_dtype,
    }
    for name in ("kv_dtype", "overlap", "prefill_first", "chunk_size", "max_num_seqs"):
        settings[name] = getattr(config, name)
    settings["gpu_memory_fraction"] = config.gpu_memory_fraction
    for name in ("range_ratio", "concurrency", "num_requests", "input_len", "output_len"):
        settings[f"workload.{name}"] = getattr(workload, name)
    with TemporaryDirectory() as folder:
        arguments = ["sweep.py", *QUIET_SIMULATION.split(), f"output_dir={folder}"]
        arguments += [f"{name}={value}" for name, value in settings.items()]
        with patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()):
            if cli.main():
                raise RuntimeError(f"the sweep failed: {' '.join(arguments)}")
        (row,) = csv.DictReader(Path(folder, "results.csv").read_text().splitlines())
    latency_ms = float(row["mean_tpot_ms"]) if run.is_closed_loop else 1000 * float(row["duration"])
    return Prediction(latency_ms=latency_ms, ttft_ms=float(row["mean_ttft_ms"]))
