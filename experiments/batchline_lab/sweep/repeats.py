"""Runs a point as many times as it asks for."""

from typing import NamedTuple

from batchline_lab.measure.capacity import Trial
from batchline_lab.measure.metrics import Metrics
from batchline_lab.measure.replay import Run
from batchline_lab.results.progress import BeginRun
from batchline_lab.results.record import Facts
from batchline_lab.sweep.encoder import choose_encoder
from batchline_lab.sweep.engines import real_source, simulated_source
from batchline_lab.sweep.notes import write_notes
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.trials import Trials


class Outcome(NamedTuple):
    repeats: list[Metrics]
    first_run: Run
    facts: Facts
    notes: list[str]


def run_point(point: Point, begin_run: BeginRun) -> Outcome:
    settings = point.settings
    source = simulated_source(settings, point.costs) if point.costs else real_source(settings)
    encoder = choose_encoder(point)

    trials = Trials(settings, source, point.spec.vocab, encoder.encode, begin_run)

    def run_repeat(repeat: int) -> Trial:
        # A real repeat shows timing noise. The simulator has none, so it draws another workload.
        seed = settings.engine.seed + (repeat if settings.simulated else 0)
        return trials.run(seed, point.trace)

    first = run_repeat(0)
    later = [run_repeat(repeat).metrics for repeat in range(1, settings.repeats)]
    return Outcome(
        repeats=[first.metrics, *later],
        first_run=first.run,
        facts=source.facts,
        notes=write_notes(point, source, encoder, first),
    )
