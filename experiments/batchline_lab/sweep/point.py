"""Runs one sweep point, from checked settings to metrics and records."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from batchline.clock import WallClock
from batchline.engine import Engine
from batchline.scheduling import make_scheduler
from batchline.scheduling.policies import load_policy
from batchline.simulation.cost_model import CostModel
from batchline.simulation.executor import SimulatedExecutor, simulated_engine
from batchline.simulation.hardware import load_hardware, load_overhead
from batchline.spec.files import ModelFiles
from batchline.spec.shape import built_in_config, load_shape
from batchline.text.tokenizer import Tokenizer
from batchline_lab.measure.capacity import search_capacity
from batchline_lab.measure.metrics import Metrics, combine, measure
from batchline_lab.measure.replay import Run, replay
from batchline_lab.results.provenance import processor_name
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.build import build_workload, fingerprint
from batchline_lab.workloads.prompts import BYTES_PER_TOKEN, Encode, estimating_encoder
from batchline_lab.workloads.traces import read_trace

# Called with the number of requests as a run begins; returns what to call as each one finishes.
Progress = Callable[[int], Callable[[], None]]


class Outcome(NamedTuple):
    metrics: Metrics
    repeats: list[Metrics]
    run: Run  # of the first repeat
    facts: dict[str, Any]
    notes: list[str]


class Point:
    """Making one reads its inputs and loads no weights, so a resumed sweep can skip it cheaply."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.simulated = settings, settings.executor == "sim"
        workload, engine = settings.workload, settings.engine
        load_policy(engine.policy)  # refuse a bad name before the weights load
        self.trace = (
            read_trace(workload.path, workload.num_requests, workload.time_unit)
            if workload.path
            else None
        )
        self.shape = load_shape(
            settings.model.path, prefer_built_in=self.simulated or engine.random_weights
        )
        self.costs: CostModel | None = None
        if self.simulated:
            hardware = load_hardware(settings.hardware.path)
            machine = (hardware, load_overhead(settings.engine_profile, hardware))
            self.costs = CostModel(
                self.shape,
                *machine,
                settings.tensor_parallel,
                settings.weight_dtype,
                engine.kv_dtype,
            )
        self._facts: dict[str, Any] = {}
        self._notes: list[str] = []

    def inputs(self) -> dict[str, str | None]:
        """What the settings only name: if one of these changes, a stored result is not this point's."""
        source = Path(str(self.settings.engine.policy).rpartition(":")[0])
        return {
            "trace": self.trace and fingerprint(self.trace),
            "model": repr(self.shape),
            "hardware": repr((self.costs.hardware, self.costs.overhead)) if self.costs else None,
            "policy": source.read_text() if source.is_file() else None,
        }

    def run(self, progress: Progress = lambda _: lambda: None) -> Outcome:
        settings, repeats, first = self.settings, [], None
        fresh_engine = self._start_simulation() if self.simulated else self._load_model()
        for repeat in range(settings.repeats):
            # A real repeat shows timing noise. The simulator has none, so it draws another workload.
            run_at = partial(
                self._run_once,
                fresh_engine,
                settings.engine.seed + repeat * self.simulated,
                progress,
            )
            run, metrics = (
                search_capacity(run_at, settings.capacity)
                if settings.capacity.search
                else run_at(settings.workload.rate)
            )
            repeats.append(metrics)
            first = first or run
        assert first is not None
        return Outcome(
            combine(repeats), repeats, first, self._facts, self._notes_on(first, repeats[0])
        )

    def _start_simulation(self) -> Callable[[], Engine]:
        assert self.costs is not None
        self._facts = {"timing": "simulated", "backend": None, "device": self.costs.hardware.name}
        self._notes.append(
            f"Simulated, not measured. The profile describes {self.costs.hardware.source}."
        )
        return partial(simulated_engine, self.settings.engine, self.costs)

    def _load_model(self) -> Callable[[], Engine]:
        from batchline.runtime.executor import (
            ModelExecutor,  # torch, which a simulation never loads
        )

        gc.collect()  # the last point's weights
        config = self.settings.engine
        executor = ModelExecutor(self.settings.model.path, config)
        executor.warm_up()
        backend, timing = executor.backend, "measured"
        on_gpu = backend.device.type == "cuda"
        if backend.interpreted or (config.measure_activations and not on_gpu):
            timing = f"not a timing ({'interpreter' if backend.interpreted else 'profiler'})"
        self._facts = {
            "timing": timing,
            "backend": backend.name,
            "device": backend.device_name if on_gpu else processor_name(),
        }
        self._notes.append(f"Ran with {backend.describe()}.")
        if timing == "measured" and self.settings.repeats == 1:
            self._notes.append(
                "Each point ran once, so small differences may be noise: repeats=3 shows the spread."
            )
        sizes = (executor.num_blocks, executor.max_model_len)
        return lambda: Engine(make_scheduler(config, *sizes), executor, WallClock(), executor.label)

    def _run_once(
        self, fresh_engine: Callable[[], Engine], seed: int, progress: Progress, rate: float | None
    ) -> tuple[Run, Metrics]:
        settings, workload = self.settings, self.settings.workload.model_copy(update={"rate": rate})
        encoder = self._encoder if self.trace or not self.simulated else None
        items, engine = (
            build_workload(workload, seed, self.shape.vocab, self.trace, encoder),
            fresh_engine(),
        )
        closed_loop = workload.concurrency is not None and rate is None
        run = replay(
            engine, items, self.shape.vocab, workload.concurrency, closed_loop, progress(len(items))
        )
        metrics = measure(run, settings.slo, settings.engine.max_num_seqs) | {
            "pool_blocks": engine.scheduler.pool.num_blocks
        }
        if isinstance(engine.executor, SimulatedExecutor):
            metrics |= engine.executor.utilisation(metrics["duration"])
        return run, metrics

    def _encoder(self) -> Encode:
        settings, model = self.settings, self.settings.model.path
        downloads_nothing = self.simulated or (
            settings.engine.random_weights and built_in_config(model) is not None
        )
        if settings.workload.tokenizer:
            files = ModelFiles(settings.workload.tokenizer)
        elif (Path(model).expanduser().is_dir() or not downloads_nothing) and ModelFiles(
            model
        ).find("tokenizer.json"):
            files = ModelFiles(model)
        else:
            self._notes.append(
                f"Text was counted as a token per {BYTES_PER_TOKEN} bytes; workload.tokenizer gives exact counts."
            )
            return estimating_encoder(self.shape.vocab)
        return partial(Tokenizer(files).encode, add_special_tokens=False)

    def _notes_on(self, run: Run, metrics: Metrics) -> list[str]:
        notes = list(self._notes)
        if self.trace:
            last = self.trace.rows[-1].time
            span = "no times" if last is None else f"recorded over {last:,.1f} s"
            notes.append(
                f"Read {len(self.trace.rows):,} requests in the {self.trace.format} format, {span}."
            )
        causes = Counter(error for error in run.requests["error"] if error)
        if causes:
            listed = "; ".join(f"{count:,} x {cause}" for cause, count in causes.most_common(3))
            notes.append(
                f"{causes.total():,} of {len(run.requests['error']):,} requests failed: {listed}."
            )
        if metrics.get("capacity_rps", 0) > 1.1 * metrics.get("saturation_rps", 0):
            notes.append(
                "A capacity is above the throughput at saturation, so it may not last: use more requests."
            )
        return list(dict.fromkeys(notes))
