"""Lists a published run's steps once, and gathers them into kinds that are quick to price.

No arrival in a closed loop depends on the clock, so its steps are the same under any coefficients.
"""

import math
from array import array
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline import SamplingParams
from batchline.engine import Engine
from batchline.scheduling import Request
from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline_lab.measure.clients import Clients
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.fast_forward import can_fast_forward, fast_forward
from batchline_lab.simulation.fitting.published_runs import PublishedRun
from batchline_lab.simulation.hardware import Hardware, Overhead, load_hardware
from batchline_lab.simulation.step_work import AttentionWork, StepWork, attention_work
from batchline_lab.workloads.build import Item, build_workload

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# A listed step has an `AttentionWork`'s first six fields, and then its spans and its samples.
STEP_COLUMNS = 8
# Steps are of one kind if their decodes, decode keys and queries each lie in the same 1/n of a
# natural logarithm.
BINS_PER_LOG = (12, 6, 8)
INSTANT_S = 1e-9  # any turnaround that is above 0 and shorter than a step gives the same steps


class Schedule(NamedTuple):
    """A schedule dates each request's moments by the number of steps that had ended."""

    steps: Integers  # [steps, STEP_COLUMNS]
    sent: Integers
    first_token: Integers
    last_token: Integers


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
        """Return the settings in which runs must agree to share a cost model."""
        run = self.published
        kv_dtype = run.engine_config().kv_dtype
        return run.hardware, run.known_model, run.tp, run.weight_dtype, kv_dtype, run.engine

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


def schedule_runs(data: Path, runs: Sequence[PublishedRun]) -> list[ScheduledRun]:
    """Run each through the scheduler, but only once for all runs that would get the same steps."""
    spec_of = cache(lambda path: load_spec(path, prefer_built_in=True))
    hardware_of = cache(load_hardware)
    known: dict[Hashable, ScheduledRun] = {}
    scheduled = []
    for run in runs:
        spec = spec_of(run.model_path(data))
        config = run.engine_config()
        workload = run.workload()
        costs = _costs(run, spec, hardware_of(run.hardware), Overhead())
        enough_blocks = run.concurrency * (
            (run.input_len + run.output_len) // config.block_size + 2
        )
        usable_blocks = min(costs.count_blocks(config), enough_blocks)
        load = (repr(workload), config.prefill_first, config.overlap, usable_blocks)
        if load not in known:
            items = build_workload(workload, config.seed, spec.vocab)
            schedule = list_steps(simulated_engine(config, costs), items)
            known[load] = _gather(run, spec, schedule, items)
        scheduled.append(known[load]._replace(published=run, spec=spec))
    return scheduled


def list_steps(engine: Engine, items: Sequence[Item]) -> Schedule:
    """Serve the items in a closed loop with a client for each slot, and list the steps.

    Unlike `replay` it keeps no timeline of slots, so it can fast-forward from the first step.
    """
    assert can_fast_forward(engine)
    requests = [
        Request(index, range(len(item.prompt)), SamplingParams(max_tokens=item.output_len))
        for index, item in enumerate(items)
    ]
    slots = engine.scheduler.config.slots
    clients = Clients(requests, {}, slots, closed_loop=True, turnaround_s=INSTANT_S)
    steps = array("d")
    ended_by = {}  # the number of steps, by the time at which the last of them ended

    def send_arrivals() -> bool:
        clients.send_what_is_due(engine)
        return clients.next_arrival() < math.inf

    while clients.have_more() or engine.has_work():
        more_arrivals = send_arrivals()
        finished = []
        if decodes := fast_forward(engine, clients.next_arrival(), send_arrivals):
            rows = len(decodes.cached)
            for keys in islice(count(sum(decodes.cached) + rows, rows), len(decodes.starts)):
                steps.extend((rows, keys, 0, 0, 0, 0, rows, rows))
            finished = decodes.finished
        elif step := engine.step(more_arrivals):
            spans = step.plan.spans
            samples = sum([span.sample_at is not None for span in spans])
            steps.extend((*attention_work(spans, window=None)[:6], len(spans), samples))
            finished = [request for request in step.updated if request.finish_reason]
        else:
            engine.wait_for_work(clients.next_arrival())
        ended_by[engine.clock.now()] = len(steps) // STEP_COLUMNS
        for request in finished:
            clients.receive(request)

    last_token = [ended_by[request.token_times[-1]] for request in requests]
    return Schedule(
        steps=np.array(steps, np.int64).reshape(-1, STEP_COLUMNS),
        sent=np.array([0] * slots + sorted(last_token))[: len(requests)],
        first_token=np.array([ended_by[request.token_times[0]] for request in requests]),
        last_token=np.array(last_token),
    )


def _costs(run: PublishedRun, spec: ModelSpec, hardware: Hardware, overhead: Overhead) -> CostModel:
    return CostModel(
        spec=spec,
        hardware=hardware,
        overhead=overhead,
        tensor_parallel=run.tp,
        weight_dtype=run.weight_dtype,
        kv_dtype=run.engine_config().kv_dtype,
    )


def _gather(
    run: PublishedRun, spec: ModelSpec, schedule: Schedule, items: Sequence[Item]
) -> ScheduledRun:
    steps, sent, first_token, last_token = schedule
    bins = np.log1p(steps[:, : len(BINS_PER_LOG)]) * BINS_PER_LOG
    names = bins.astype(np.int64) @ 1000 ** np.arange(len(BINS_PER_LOG))
    _, kind_of_step, sizes = np.unique(names, return_inverse=True, return_counts=True)
    means = np.array([np.bincount(kind_of_step, column) / sizes for column in steps.T]).T
    kinds = []
    for *totals, spans, samples in means.round().astype(int).tolist():
        attention = AttentionWork._make([*totals, 0, 0])  # no useful pairs, and no draft tokens
        kinds.append(StepWork(spans, samples, useful_tokens=0, attention=[attention]))

    def mean_over_requests(start: Integers, stop: Integers, weights: Floats) -> Floats:
        """Count each request's steps from `start` to `stop` with its weight, by kind."""
        length = len(steps) + 1
        changes = np.bincount(start, weights, length) - np.bincount(stop, weights, length)
        return np.bincount(kind_of_step, changes.cumsum()[:-1]) / len(items)

    latency_weights = sizes.astype(np.float64)
    if run.is_closed_loop:
        gaps = np.array([item.output_len - 1 for item in items])
        latency_weights = mean_over_requests(first_token, last_token, 1 / gaps)
    ttft_weights = mean_over_requests(sent, first_token, np.ones(len(items)))
    return ScheduledRun(run, spec, kinds, latency_weights, ttft_weights)
