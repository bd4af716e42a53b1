"""A published run's steps, listed once and gathered into kinds, so that pricing them is quick."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline_lab.simulation.attention_work import AttentionWork
from batchline_lab.simulation.cost_model import CostModel, StepWork
from batchline_lab.simulation.hardware import Hardware, Overhead, load_hardware
from batchline_lab.workloads.build import build_workload
from helpers import closed_loop as loop
from helpers.closed_loop import Integers, Schedule, closed_loop_schedule
from helpers.published_runs import PublishedRun, read_runs

Floats = NDArray[np.float64]

# Steps are of one kind if each of these columns is within the same 1/n of a natural logarithm.
BINS_PER_LOG = {loop.DECODES: 12, loop.DECODE_KEYS: 6, loop.QUERIES: 8}


class Prediction(NamedTuple):
    latency_ms: float  # mean TPOT in a closed loop; the batch's latency otherwise
    ttft_ms: float


class ScheduledRun(NamedTuple):
    published: PublishedRun
    spec: ModelSpec
    kinds: list[StepWork]  # the mean step of each
    # How often a kind's duration counts towards each figure.
    latency_weights: Floats
    ttft_weights: Floats

    def costs(self, hardware: Hardware, overhead: Overhead) -> CostModel:
        return _costs(self.published, self.spec, hardware, overhead)

    def deployment(self) -> tuple[object, ...]:
        """Runs that agree in this can share their costs."""
        run = self.published
        kv_dtype = run.engine_config().kv_dtype
        return run.card, run.known_model, run.tp, run.weight_dtype, kv_dtype, run.engine

    def predict(self, costs: CostModel) -> Prediction:
        priced = [costs.price(work) for work in self.kinds]
        seconds = np.array([cost.seconds for cost in priced])
        if self.published.engine_config().overlap:
            host_s = np.array([cost.host_seconds for cost in priced])
            seconds = np.maximum(host_s, seconds - host_s)
        return Prediction(
            latency_ms=1000 * float(seconds @ self.latency_weights),
            ttft_ms=1000 * float(seconds @ self.ttft_weights - costs.overhead.turnaround),
        )


def schedule_runs(data: Path, runs: Sequence[PublishedRun] | None = None) -> list[ScheduledRun]:
    """All that were published, unless `runs` names some."""
    spec_of = cache(lambda path: load_spec(path, prefer_built_in=True))
    card_of = cache(load_hardware)
    scheduled = []
    for run in read_runs(data) if runs is None else runs:
        spec = spec_of(run.model_path(data))
        config = run.engine_config()
        num_blocks = _costs(run, spec, card_of(run.card), Overhead()).count_blocks(config)
        items = build_workload(run.workload(), config.seed, spec.vocab)
        scheduled.append(_gathered(run, spec, closed_loop_schedule(items, config, num_blocks)))
    return scheduled


def _costs(run: PublishedRun, spec: ModelSpec, hardware: Hardware, overhead: Overhead) -> CostModel:
    return CostModel(
        spec=spec,
        hardware=hardware,
        overhead=overhead,
        tensor_parallel=run.tp,
        weight_dtype=run.weight_dtype,
        kv_dtype=run.engine_config().kv_dtype,
    )


def _gathered(run: PublishedRun, spec: ModelSpec, schedule: Schedule) -> ScheduledRun:
    assert not any(layer.attention.window for layer in spec.layers)  # the twin knows of none
    steps, requests = schedule
    bins = np.log1p(steps[:, list(BINS_PER_LOG)]) * list(BINS_PER_LOG.values())
    names = bins.astype(np.int64) @ 1000 ** np.arange(len(BINS_PER_LOG))
    _, kind_of_step, sizes = np.unique(names, return_inverse=True, return_counts=True)
    means = np.array([np.bincount(kind_of_step, column) / sizes for column in steps.T]).T

    def mean_over_requests(start: Integers, stop: Integers, weights: Floats) -> Floats:
        """Each request counts its steps from `start` to `stop` with its weight."""
        length = len(steps) + 1
        changes = np.bincount(start, weights, length) - np.bincount(stop, weights, length)
        return np.bincount(kind_of_step, changes.cumsum()[:-1]) / len(requests)

    sent = requests[:, loop.SENDING]
    first = requests[:, loop.FIRST_TOKEN]
    latency_weights = sizes.astype(np.float64)
    if run.is_closed_loop:
        gaps = requests[:, loop.FINAL_LENGTH] - requests[:, loop.PROMPT] - 1
        latency_weights = mean_over_requests(first, requests[:, loop.LAST_TOKEN], 1 / gaps)
    return ScheduledRun(
        published=run,
        spec=spec,
        kinds=[_work(step) for step in means.round().astype(int).tolist()],
        latency_weights=latency_weights,
        ttft_weights=mean_over_requests(sent, first, np.ones(len(requests))),
    )


def _work(step: Sequence[int]) -> StepWork:
    attention = AttentionWork(
        decodes=step[loop.DECODES],
        decode_keys=step[loop.DECODE_KEYS],
        queries=step[loop.QUERIES],
        keys=step[loop.KEYS],
        pairs=step[loop.PAIRS],
        longest=step[loop.LONGEST],
        useful_pairs=0,
    )
    return StepWork(
        spans=step[loop.SPANS],
        samples=step[loop.SAMPLES],
        useful_tokens=0,
        attention=[attention],
    )
