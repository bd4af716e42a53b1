"""How often a single simulated run's 95% intervals hold the mean over many seeds."""

import argparse
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchline.config import EngineConfig
from batchline.spec.loading import load_spec
from batchline_lab.measure.intervals import Deviations, paired_margin, run_intervals
from batchline_lab.measure.metrics import Limits, as_figures, measure
from batchline_lab.measure.replay import replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import load_hardware, load_overhead
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import WorkloadSettings

METRICS = (
    "output_throughput",
    "mean_e2el_ms",
    "median_ttft_ms",
    "p99_ttft_ms",
    "median_tpot_ms",
    "p99_itl_ms",
    "p99_e2el_ms",
)
SLOTS = 8
CHUNK_SIZES = (512, 256)  # the second is for the paired difference
# Requests, and the rate as a share of saturation.
CASES = ((24, math.inf), (200, 0.5), (200, 0.9), (1000, 0.5), (1000, 0.9))


class Sample(NamedTuple):
    figures: dict[str, float]
    deviations: Deviations


def simulate(costs: CostModel, chunk_size: int, requests: int, rate: float, seed: int) -> Sample:
    workload = WorkloadSettings(
        name="heavy_tail", num_requests=requests, rate=rate, input_len=256, output_len=32
    )
    vocab = costs.spec.vocab
    engine = simulated_engine(
        EngineConfig(chunk_size=chunk_size, max_num_seqs=SLOTS, overlap=False), costs
    )
    run = replay(engine, build_workload(workload, seed, vocab), vocab)
    intervals = run_intervals(run.requests, run.gaps_ms, Limits())
    metrics = as_figures(measure(run, Limits(), SLOTS))
    return Sample({**metrics, **intervals.bounds}, intervals.deviations)


def coverage(samples: Sequence[Sample], metric: str) -> float:
    figures = [sample.figures for sample in samples]
    truth = np.mean([run[metric] for run in figures])
    held = [run[f"{metric}_low"] <= truth <= run[f"{metric}_high"] for run in figures]
    return float(np.mean(held))


def paired_coverage(firsts: Sequence[Sample], seconds: Sequence[Sample], metric: str) -> float:
    differences = []
    margins = []
    for first, second in zip(firsts, seconds, strict=True):
        differences.append(second.figures[metric] - first.figures[metric])
        margins.append(paired_margin(first.deviations[metric], second.deviations[metric]))
    errors = np.abs(np.array(differences) - np.mean(differences))
    return float(np.mean(errors <= np.array(margins)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    hardware = load_hardware("h100")
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    costs = CostModel(spec=spec, hardware=hardware, overhead=load_overhead("vllm", hardware))
    saturated = simulate(costs, CHUNK_SIZES[0], requests=1000, rate=math.inf, seed=0)
    saturation = saturated.figures["request_throughput"]

    print("Simulated. Percent of seeds covered: one run / a paired difference.")
    print("requests", "load", *METRICS, sep=" | ")
    for requests, load in CASES:
        firsts, seconds = (
            [simulate(costs, chunk_size, requests, load * saturation, seed) for seed in seeds]
            for chunk_size in CHUNK_SIZES
        )
        cells = [
            f"{100 * coverage(firsts, metric):.0f} / "
            f"{100 * paired_coverage(firsts, seconds, metric):.0f}"
            for metric in METRICS
        ]
        print(requests, load, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
