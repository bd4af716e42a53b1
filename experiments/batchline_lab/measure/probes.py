"""The runs of a capacity search: how long they are, and when one can be given up."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from batchline.scheduling import Request
from batchline_lab.measure.metrics import Limits
from batchline_lab.measure.records import gaps_of, latencies_of
from batchline_lab.measure.replay import Run
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import Trace

LONG_PROBE = 6000  # requests
# A probe can tell a steady queue from a growing one if it has this many requests.
ENOUGH_REQUESTS = 1000
SIMULATED_PILOT = 200
SIMULATED_SPANS = 700_000  # that a simulated probe can afford; not seconds, which differ by machine
PROMPT_TOKENS_PER_SPAN = 512
REAL_PILOT = 24
REAL_TRACE_ROWS = 200
REAL_PROBE_S = 30.0


class ProbeLengths(NamedTuple):
    """Numbers of requests."""

    pilot: int  # of a first run, which shows the saturation throughput roughly
    long: int | None  # None for a real run of drawn requests, which is limited by its time

    def at(self, rate: float) -> int:
        """Return the length of a long probe at this rate."""
        return self.long or max(self.pilot, min(int(rate * REAL_PROBE_S), LONG_PROBE))


def probe_lengths(workload: WorkloadSettings, trace: Trace | None, simulated: bool) -> ProbeLengths:
    """They depend on no setting of the engine, so capacities that are compared share their rows."""
    asked = workload.num_requests or 0
    if trace is None and not simulated:
        return ProbeLengths(pilot=asked or REAL_PILOT, long=None)
    if not simulated:
        long = asked or REAL_TRACE_ROWS
    elif trace is not None and asked >= ENOUGH_REQUESTS:
        long = asked
    else:
        affordable = int(SIMULATED_SPANS / _spans_per_request(workload, trace))
        long = max(asked, SIMULATED_PILOT, min(affordable, LONG_PROBE))
    if trace is not None:
        long = min(long, len(trace.requests))
    return ProbeLengths(min(long, SIMULATED_PILOT if simulated else asked or REAL_PILOT), long)


def _spans_per_request(workload: WorkloadSettings, trace: Trace | None) -> float:
    if trace is None:
        return workload.output_len + workload.input_len / PROMPT_TOKENS_PER_SPAN
    return fmean(
        (request.output_len or workload.output_len) + request.input_len / PROMPT_TOKENS_PER_SPAN
        for request in trace.requests
    )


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
