"""Runs a point: it opens a real or simulated engine, and then runs each repeat on it.

A repeat is one replay of the workload, or a capacity search. The sweep builds engines nowhere else.
"""

import gc
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from batchline.engine import Engine, WallClock
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.routers import RouterConfig
from batchline.spec.model import ModelSpec
from batchline_lab.measure.capacity import (
    MissWatch,
    ProbeLengths,
    Trial,
    probe_lengths,
    search_capacity,
)
from batchline_lab.measure.cluster import Deployment
from batchline_lab.measure.contention import CoreUsage, was_busy
from batchline_lab.measure.intervals import (
    INTERVAL_RUNS,
    SEED_STRIDE,
    Spread,
    combine,
    default_interval_runs,
)
from batchline_lab.measure.metrics import (
    SPREAD_OF,
    Figures,
    Metrics,
    NothingCompleted,
    as_figures,
    measure,
)
from batchline_lab.measure.replay import Run, replay
from batchline_lab.measure.replicas import replica_rows
from batchline_lab.measure.tenants import tenant_rows
from batchline_lab.results.provenance import processor_name, usable_cores
from batchline_lab.results.record import BUSY, Facts, RunFields
from batchline_lab.results.terminal import BeginRun
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.deployment import Side, simulated_deployment
from batchline_lab.simulation.executor import Speculation, mean_utilisation
from batchline_lab.sweep.notes import state_accuracy, write_notes
from batchline_lab.sweep.point import Point, choose_encoder, read_costs
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.build import build_workload, is_rescaled, spread_ticks
from batchline_lab.workloads.prompts import Encode
from batchline_lab.workloads.resampling import resample_trace
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import Trace


class EngineSource(NamedTuple):
    deploy: Callable[[RouterConfig], Deployment]  # with empty queues and cold caches
    describe: Callable[[], tuple[Facts, list[str]]]  # how its engines ran, as facts and notes
    close: Callable[[], None] = lambda: None
    turnaround_s: float = 0.0  # of a simulated engine's clients, who reach it over a network
    measure_quality: Callable[[], dict[str, float]] = dict


class Outcome(NamedTuple):
    fields: RunFields  # for the point's record
    first_run: Run


def run_point(point: Point, begin_run: BeginRun) -> Outcome:
    settings = point.settings
    if point.costs:
        source = _simulated_source(settings, point.costs, point.draft_spec)
    else:
        source = _real_source(settings)
    # A trace's figures are those of the trace itself, so its further repeats are interval runs.
    has_trace = point.trace is not None
    averaged = 1 if settings.simulated and has_trace else settings.repeats
    with closing(source):
        encoder = choose_encoder(point)
        trials = Trials(point, source, encoder.encode, begin_run)
        first = trials.repeat(0)
        repeats = [as_figures(first.metrics)]
        repeats += [as_figures(trials.repeat(number).metrics) for number in range(1, averaged)]
        further = max(_count_interval_runs(settings, first.metrics), settings.repeats - averaged)
        interval_runs = [trials.interval_run(number) for number in range(further)]
        facts, notes = source.describe()
        quality = source.measure_quality() if settings.quality.measure else {}
    if point.costs:
        accuracy, remarks = state_accuracy(settings, point.costs, first.run)
        facts, notes = facts | accuracy, notes + remarks
    spread = Spread.of(repeats, interval_runs, is_real=not settings.simulated, has_trace=has_trace)
    fields = RunFields(
        status="ok",
        metrics={**combine(repeats, spread, with_std=settings.repeats > 1), **quality},
        repeats=list(repeats),
        interval_runs=interval_runs,
        facts=facts,
        notes=notes + write_notes(point, encoder, first),
        tenants=tenant_rows(first.run, settings.slo),
        replicas=replica_rows(
            run=first.run,
            duration=first.metrics["duration"],
            gpus=settings.replica_gpus,
            prefill_replicas=settings.prefill_replicas,
        ),
    )
    return Outcome(fields, first.run)


def _count_interval_runs(settings: Settings, first: Metrics) -> int:
    if not settings.simulated:
        return 0
    if settings.interval_runs is not None:
        return settings.interval_runs
    if settings.capacity.search or settings.repeats >= INTERVAL_RUNS:
        return 0
    return default_interval_runs(
        requests=first["completed"] + first["failed"],
        input_tokens=first["total_input_tokens"],
        output_tokens=first["total_output_tokens"],
    )


class Trials(NamedTuple):
    point: Point
    source: EngineSource
    encode: Encode | None
    begin_run: BeginRun
    keeps_timeline: bool = True

    def repeat(self, number: int) -> Trial:
        """A real repeat shows timing noise. The simulator has none, so it takes the next seed."""
        settings = self.point.settings
        return self._run(settings.engine.seed + (number if settings.simulated else 0))

    def interval_run(self, number: int) -> Figures:
        seed = self.point.settings.engine.seed + SEED_STRIDE * (number + 1)
        try:
            trial = self._replace(keeps_timeline=False)._run(seed, resamples=True)
        except NothingCompleted:
            return {}
        figures = as_figures(trial.metrics)
        return {name: figures[name] for name in SPREAD_OF if name in figures}

    def _run(self, seed: int, resamples: bool = False) -> Trial:
        settings = self.point.settings
        trace = self.point.trace
        # Ticks are found on the whole trace. A resampled one, or its first rows, may not show them.
        if trace is not None and (settings.capacity.search or is_rescaled(settings.workload)):
            trace = spread_ticks(trace, seed)
        if trace is not None and settings.capacity.search:
            trace = trace._replace(requests=trace.requests[: self._probe_lengths().long])
        if trace is not None and resamples:
            trace = resample_trace(trace, seed)
        if settings.capacity.search:
            return self._search(seed, trace)
        return self._run_once(settings.workload, seed, trace)

    def _probe_lengths(self) -> ProbeLengths:
        settings = self.point.settings
        return probe_lengths(
            settings.workload, self.point.trace, settings.simulated, settings.max_replicas
        )

    def _search(self, seed: int, trace: Trace | None) -> Trial:
        settings = self.point.settings
        slots = sum(engine.slots for engine in settings.replica_engines)

        def run_probe(rate: float, requests: int, watch: MissWatch | None = None) -> Trial:
            changes: dict[str, object] = {"rate": rate, "num_requests": requests}
            if rate == math.inf:  # a bounded queue, or a policy could put off the long requests
                changes = {"num_requests": requests, "rate": None, "think_s": 0.0}
                changes |= {"time_scale": 0.0, "concurrency": 2 * slots}
            first_rows = trace and trace._replace(requests=trace.requests[:requests])
            workload = settings.workload.model_copy(update=changes)
            return self._run_once(workload, seed, first_rows, watch)

        return search_capacity(run_probe, self._probe_lengths(), settings.slo, settings.capacity)

    def _run_once(
        self,
        workload: WorkloadSettings,
        seed: int,
        trace: Trace | None,
        watch: MissWatch | None = None,
    ) -> Trial:
        settings = self.point.settings
        vocab = self.point.spec.vocab
        items = build_workload(workload, seed, vocab, trace=trace, encode=self.encode)
        if watch:
            watch.expect([item.output_len for item in items])
        deployment = self.source.deploy(settings.router_config(seed))
        longest = workload.max_tokens or deployment.engines[-1].scheduler.limits.context
        advance = self.begin_run(len(items))

        def on_finish(request: Request) -> None:
            advance()
            if watch:
                watch.see(request)

        run = replay(
            served_by=deployment,
            items=items,
            vocab=vocab,
            concurrency=workload.concurrency,
            closed_loop=workload.closed_loop,
            turnaround_s=self.source.turnaround_s,
            stated_max_tokens=longest if workload.hide_lengths else None,
            on_finish=on_finish,
            keeps_timeline=self.keeps_timeline,
        )
        max_num_seqs = sum(engine.max_num_seqs for engine in settings.replica_engines)
        metrics = measure(run, settings.slo, max_num_seqs)
        metrics["pool_blocks"] = run.pool_blocks[-1]
        if settings.simulated:
            utilisation = mean_utilisation(deployment.engines, metrics["duration"])
            metrics["flop_utilisation"] = utilisation.flops
            metrics["bandwidth_utilisation"] = utilisation.bandwidth
        return Trial(run, metrics)


def _simulated_source(
    settings: Settings, costs: CostModel, draft: ModelSpec | None
) -> EngineSource:
    speculation = None
    if settings.engine.max_lookahead and settings.acceptance_rate is not None:
        draft_costs = read_costs(settings, draft, tensor_parallel=1) if draft else None
        speculation = Speculation(settings.acceptance_rate, draft_costs)
    facts = Facts(
        timing="simulated",
        backend=None,
        device=costs.hardware.name,
        profile_source=costs.hardware.source,
        steps_overlap=settings.engine.overlaps(costs.hardware.overlaps),
    )
    prefillers = settings.prefill_replicas
    decode = Side(settings.replicas - prefillers, settings.engine, costs, speculation)
    prefill = None
    if prefillers:
        config = settings.prefill_engine
        prefill_costs = read_costs(settings, costs.spec, config.tensor_parallel)
        prefill = Side(prefillers, config, prefill_costs, speculation)
    return EngineSource(
        deploy=partial(simulated_deployment, decode, prefill, link=settings.link),
        describe=lambda: (facts, []),
        turnaround_s=costs.overhead.turnaround,
    )


def _real_source(settings: Settings) -> EngineSource:
    """Load the weights, warm up, and return a source of real engines."""
    # Imported here, because a simulation never loads torch.
    import torch

    from batchline.runtime.executor import open_drafter, warm_up
    from batchline.runtime.ranks.leader import open_executor
    from batchline_lab.measure.quality import compare, is_exact, read, read_exactly

    gc.collect()  # the last point's weights
    config = settings.engine
    exact = None
    if settings.quality.measure and not is_exact(config):  # first, so one model is held at a time
        exact = read_exactly(settings.model.path, config, settings.quality)
        gc.collect()
    executor = open_executor(settings.model.path, config)
    try:
        drafter = open_drafter(executor)
        warm_up(executor, drafter)
    except BaseException:
        executor.close()
        raise
    backend = executor.backend
    overlap = config.overlaps(backend.on_gpu)
    threads = 1 if backend.on_gpu else torch.get_num_threads()
    is_one_process = config.tensor_parallel == 1  # other ranks would look like rivals
    usage_before = CoreUsage.now(usable_cores())

    def deploy(router: RouterConfig) -> Deployment:
        scheduler = make_scheduler(
            config, executor.num_blocks, executor.max_model_len, windows=executor.layout.windows
        )
        engine = Engine(scheduler, executor, WallClock(), executor.label, overlap, drafter)
        return Deployment([engine], router)

    def describe() -> tuple[Facts, list[str]]:
        """Call it after the runs, since a kernel file may first launch Triton during one."""
        if backend.gpu_stand_in:
            timing = f"not a timing ({backend.gpu_stand_in})"
        elif config.measure_activations and not backend.on_gpu:
            timing = "not a timing (profiler)"
        elif is_one_process and was_busy(usage_before, CoreUsage.now(usable_cores()), threads):
            timing = BUSY
        else:
            timing = "measured"
        device = backend.device_name if backend.on_gpu else processor_name()
        note = f"Ran with {backend.describe()}{', overlapping steps' if overlap else ''}."
        return Facts(timing=timing, backend=backend.name, device=device), [note]

    def measure_quality() -> dict[str, float]:
        found = read(executor, settings.quality)
        return compare(found, exact or found)

    return EngineSource(deploy, describe, executor.close, measure_quality=measure_quality)
