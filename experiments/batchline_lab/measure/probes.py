"""The runs of a capacity search: how long they are, and when one can be given up."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchline.scheduling import Request
from batchline_lab.measure.metrics import Limits
from batchline_lab.measure.records import gaps_of, latencies_of
from batchline_lab.measure.replay import Run

LONG_PROBE = 6000  # requests
SIMULATED_PILOT = 200
# A simulated probe's cost, counted in spans so that it is the same on every machine.
SIMULATED_WORK = 2_100_000
SPANS_PER_STEP = 12  # a step costs the simulator as much as this many
REAL_PROBE_S = 30.0


class ProbeLengths(NamedTuple):
    asked: int | None  # `workload.num_requests`. No long probe is shorter
    available: int  # in the trace
    simulated: bool

    @property
    def pilot(self) -> int:
        """A first run, which shows what a request costs."""
        return min(SIMULATED_PILOT if self.simulated else self.asked or 24, self.available)

    def fitted_to(self, pilot: Run) -> Callable[[float], int]:
        """From a rate to the number of requests that a long probe can afford."""
        steps = pilot.steps
        spans = steps["running"].sum() / len(pilot.requests["request"])  # of one request
        shortest_step_s = np.percentile(steps["model_s"], 5)
        saturated_steps = np.count_nonzero(steps["waiting"]) / len(pilot.requests["request"])

        def length_at(rate: float) -> int:
            affordable = rate * REAL_PROBE_S
            if self.simulated:  # a lighter load has shorter steps, and so more for each request
                own_steps = max(saturated_steps, min(spans, 1 / (rate * shortest_step_s)))
                affordable = SIMULATED_WORK / (spans + SPANS_PER_STEP * own_steps)
            wanted = max(min(int(affordable), LONG_PROBE), self.asked or self.pilot)
            return min(wanted, self.available)

        return length_at


def steady_throughput(saturated: Run) -> float:
    """Requests a second, from when the first batch has turned over until the queue is empty."""
    requests = saturated.requests
    steps = saturated.steps
    ends = requests["arrival_s"] + requests["e2el_ms"] / 1000
    ends = np.sort(ends[~np.isnan(ends)])
    overall = float(len(ends) / ends[-1])

    batch = int(steps["running"].max())
    last_queue_s = steps["start_s"][steps["waiting"] > 0].max(initial=0.0)
    steady = ends[batch:][ends[batch:] <= last_queue_s]
    if len(steady) <= 2 * batch or steady[-1] == steady[0]:
        return overall
    # Those that end with the first were computed before it, so they do not count.
    return max(overall, float(np.count_nonzero(steady > steady[0]) / (steady[-1] - steady[0])))


class Missed(Exception):
    """The probe would miss a limit whatever its other requests did."""


class MissWatch:
    """Counts the samples that are over each limit, as requests finish."""

    def __init__(self, limits: Limits, max_queue_s: float) -> None:
        self._limits_s = {name: ms / 1000 for name, ms in limits.stated().items()}
        self._share = 1 - limits.percentile / 100
        self._max_queue_s = max_queue_s
        self._allowed: dict[str, float] = {}

    def expect(self, output_lengths: Sequence[int]) -> None:
        """One more than the percentile leaves, since it is interpolated."""
        for name in self._limits_s:
            samples = sum(output_lengths) if name == "itl" else len(output_lengths)
            self._allowed[name] = self._share * samples + 1
        self._allowed["queue"] = len(output_lengths) / 2 + 1

    def see(self, finished: Request) -> None:
        latencies = latencies_of(finished)
        self._allowed["queue"] -= latencies.queue > self._max_queue_s
        for name, limit in self._limits_s.items():
            if name == "itl":
                self._allowed[name] -= np.count_nonzero(gaps_of(finished) > limit)
            else:
                self._allowed[name] -= getattr(latencies, name) > limit
        if min(self._allowed.values()) < 0:
            raise Missed
