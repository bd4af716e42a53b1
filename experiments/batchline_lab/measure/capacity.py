"""The highest request rate that can be held within the limits.

A short run ends before its queue has grown, so it passes rates that cannot last. The search
therefore stays below saturation, and takes its answer from long probes alone.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from batchline_lab.measure.metrics import Limits, Metrics
from batchline_lab.measure.probes import (
    ENOUGH_REQUESTS,
    Missed,
    MissWatch,
    ProbeLengths,
    steady_throughput,
)
from batchline_lab.measure.replay import Run
from batchline_lab.section import Positive, Section

# The search stays within these multiples of the saturation throughput.
LOWEST = 1 / 64
HIGHEST = 0.97
ROUGH_SHARE = 1 / 8  # of a long probe's requests, for a first guess
ROUGH_TOLERANCE = 0.08
# Beside `ENOUGH_REQUESTS`, a probe needs this many for each request that runs at once.
ENOUGH_TURNOVERS = 8
STRETCHES = 10


class Capacity(Section):
    """The `capacity` settings."""

    search: bool = False
    max_queue_s: Positive = 2.0
    tolerance: Annotated[float, Field(ge=0.001, le=1)] = 0.03


class Trial(NamedTuple):
    run: Run
    metrics: Metrics


class RunProbe(Protocol):
    def __call__(self, rate: float, requests: int, watch: MissWatch | None = None) -> Trial:
        """An infinite rate keeps the queue from ever emptying."""


class Bracket(NamedTuple):
    met: float  # 0 if no rate did
    missed: float  # infinite if none did
    trial: Trial | None  # at `met`


def search_capacity(
    run_probe: RunProbe, lengths: ProbeLengths, limits: Limits, settings: Capacity
) -> Trial:
    """The trial at capacity. If no rate meets the limits, the slowest one, with a capacity of 0."""
    pilot = run_probe(math.inf, lengths.pilot)
    longer = lengths.at(steady_throughput(pilot.run))
    if longer > 2 * enough_requests(pilot):  # the probes check the rest
        longer //= 2
    saturated = run_probe(math.inf, longer) if longer > lengths.pilot else pilot
    saturation = steady_throughput(saturated.run)
    rates = (LOWEST * saturation, HIGHEST * saturation)

    def holds(rate: float, requests: int) -> Trial | None:
        try:
            trial = run_probe(rate, requests, MissWatch(limits, settings.max_queue_s))
        except Missed:
            return None
        # A limit on token gaps alone holds however long the queue is, so that is bounded too.
        is_prompt = trial.metrics["median_queue_ms"] <= 1000 * settings.max_queue_s
        return trial if is_prompt and trial.metrics["meets_slo"] else None

    def roughly_holds(rate: float) -> Trial | None:
        return holds(rate, min(lengths.at(rate), max(100, int(ROUGH_SHARE * lengths.at(rate)))))

    rough = _bisect(roughly_holds, rates[1], rates, first_step=2, tolerance=ROUGH_TOLERANCE)
    guess = rough.met or rates[0]
    requests = lengths.at(guess)
    found = _bisect(
        lambda rate: holds(rate, requests),
        start=guess,
        rates=rates,
        first_step=(1 + settings.tolerance) ** 2,
        tolerance=settings.tolerance,
    )

    # The same requests again, to their end, so that the figures show which limit they miss.
    chosen = found.trial or run_probe(rates[0], requests)
    metrics = chosen.metrics
    spread = _spread_of_heaviest_load(chosen.run)
    metrics["meets_slo"] = found.met > 0
    metrics["capacity_rps"] = found.met
    metrics["capacity_rps_low"] = found.met / (1 + spread)
    metrics["capacity_rps_high"] = min(found.missed, saturation) * (1 + spread)
    metrics["capacity_is_upper_bound"] = found.met > 0 and requests < enough_requests(chosen)
    metrics["saturation_rps"] = saturation
    return chosen


def enough_requests(trial: Trial) -> int:
    return max(ENOUGH_REQUESTS, ENOUGH_TURNOVERS * trial.metrics["peak_running"])


def _bisect(
    holds: Callable[[float], Trial | None],
    start: float,
    rates: tuple[float, float],
    first_step: float,
    tolerance: float,
) -> Bracket:
    """Steps away from `start`, further each time, until the answer changes; then halves."""
    lowest, highest = rates
    found = Bracket(met=0.0, missed=math.inf, trial=None)
    rate = start
    step = first_step
    while True:
        trial = holds(rate)
        found = found._replace(met=rate, trial=trial) if trial else found._replace(missed=rate)
        is_narrow = found.missed <= found.met * (1 + tolerance) * (1 + 1e-9)
        if is_narrow or found.met == highest or found.missed == lowest:
            return found
        if found.missed == math.inf:
            rate = min(highest, rate * step)
        elif found.met == 0:
            rate = max(lowest, rate / step)
        else:
            rate = math.sqrt(found.met * found.missed)
        step = min(2.0, step**2)


def _spread_of_heaviest_load(run: Run) -> float:
    """How far another draw of the workload may move the capacity, as a share, 19 times in 20.

    A limit binds in a run's heaviest stretch. The largest of ten normal draws has 0.59 of their
    standard deviation.
    """
    requests = run.requests
    order = np.argsort(requests["arrival_s"], kind="stable")
    sizes = [requests[column][order] for column in ("input_tokens", "output_tokens")]
    work = sum(size / size.mean() for size in sizes)
    loads, _ = np.histogram(requests["arrival_s"][order], bins=STRETCHES, weights=work)
    return float(1.96 * 0.59 * loads.std(ddof=1) / loads.mean())
