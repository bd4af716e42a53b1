"""Runs a point as many times as it asks for."""

from contextlib import closing
from typing import NamedTuple

from batchline_lab.measure.capacity import Trial
from batchline_lab.measure.intervals import Deviations, run_intervals
from batchline_lab.measure.metrics import as_figures
from batchline_lab.measure.replay import Run
from batchline_lab.measure.resample import resample_trace
from batchline_lab.results.progress import BeginRun
from batchline_lab.results.record import Facts
from batchline_lab.sweep.accuracy import Accuracy, state_accuracy
from batchline_lab.sweep.encoder import choose_encoder
from batchline_lab.sweep.engines import EngineSource, real_source, simulated_source
from batchline_lab.sweep.notes import write_notes
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.trials import Trials
from batchline_lab.workloads.build import is_rescaled
from batchline_lab.workloads.ticks import spread_ticks


class Outcome(NamedTuple):
    repeats: list[dict[str, float]]  # metrics, with their intervals
    deviations: list[Deviations]
    independent: bool  # each repeat drew new requests
    first_run: Run
    facts: Facts
    notes: list[str]


def run_point(point: Point, begin_run: BeginRun) -> Outcome:
    settings = point.settings
    if point.costs:
        source = simulated_source(settings, point.costs, point.draft_spec)
    else:
        source = real_source(settings)
    with closing(source):
        return _run_repeats(point, source, begin_run)


def _run_repeats(point: Point, source: EngineSource, begin_run: BeginRun) -> Outcome:
    settings = point.settings
    encoder = choose_encoder(point)

    trials = Trials(settings, source, point.spec.vocab, encoder.encode, begin_run)

    def run_repeat(repeat: int) -> Trial:
        # A real repeat shows timing noise. The simulator has none, so it draws another workload.
        seed = settings.engine.seed + (repeat if settings.simulated else 0)
        trace = point.trace
        # On the whole trace, whose ticks a resampled one or a search's first rows may not show.
        if trace is not None and (settings.capacity.search or is_rescaled(settings.workload)):
            trace = spread_ticks(trace, seed)
        if trace is not None and settings.simulated and repeat > 0:
            trace = resample_trace(trace, seed)
        return trials.run(seed, trace)

    first = run_repeat(0)
    repeats = []
    deviations = []
    for repeat in range(settings.repeats):
        trial = run_repeat(repeat) if repeat else first
        intervals = run_intervals(trial.run.requests, trial.run.gaps_ms, settings.slo)
        repeats.append({**as_figures(trial.metrics), **intervals.bounds})
        deviations.append(intervals.deviations)
    accuracy = Accuracy(facts=Facts(), notes=[])
    if point.costs:
        accuracy = state_accuracy(settings, point.costs, first.run)
    return Outcome(
        repeats=repeats,
        deviations=deviations,
        independent=settings.simulated and point.trace is None,
        first_run=first.run,
        facts=source.facts | accuracy.facts,
        notes=write_notes(point, source, encoder, first) + accuracy.notes,
    )
