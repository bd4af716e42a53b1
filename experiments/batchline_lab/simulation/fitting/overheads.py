"""Fits the engines' overheads to published runs. The operators' curves stay as they are."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.optimize import least_squares

from batchline_lab.simulation.cost_model import CostModel, Counts
from batchline_lab.simulation.fitting.published_runs import Floats, PublishedRun, ScheduledRun
from batchline_lab.simulation.hardware import ENGINES, Overhead, load_hardware

TURNAROUND = 1e-3  # assumed. Any time that is shorter than a step gives the same steps
# The fit starts from these round figures, and one that no run bears on stays there.
START = Overhead(
    per_step=5e-4,
    per_sequence=1e-5,
    per_layer=1e-5,
    per_sample=5e-6,
    per_expert_layer=1e-5,
    per_exchange=1e-6,
    per_launch=1.5e-5,
    expert_spread=1.0,
)
OF_EACH_ENGINE = ("per_step", "per_sequence", "per_layer", "per_sample", "per_expert_layer")
SHARED = ("per_exchange", "per_launch", "expert_spread")
SPREADS = (0.5, 1.0, 1.5, 2.0)  # the kernels are priced at these, and interpolated
PULL_TO_START = 0.05
PULL_TOGETHER = 0.45  # of the engines' figures, so that one without runs gets the others' mean
# Logarithmic errors beyond these count less and less: some runs' settings are surely misjudged.
USUAL_LATENCY_ERROR = 0.07
USUAL_TTFT_ERROR = 0.175
KNOWN_PROTOCOL_WEIGHT = 3


class OverheadFit:
    """Holds every kind of step of every run in flat arrays, with its kernels already priced."""

    def __init__(self, runs: Sequence[ScheduledRun]) -> None:
        self._published = [run.published for run in runs]
        self._run = np.repeat(np.arange(len(runs)), [len(run.kinds) for run in runs])
        self._latency_weights = np.concatenate([run.latency_weights for run in runs])
        self._ttft_weights = np.concatenate([run.ttft_weights for run in runs])
        kinds = [work for run in runs for work in run.kinds]
        self._spans = np.array([work.spans for work in kinds])
        self._samples = np.array([work.samples for work in kinds])
        self._is_eager = np.array([work.is_eager for work in kinds])

        bare = list(_bare_costs(runs))
        self._kernels_s = np.concatenate(list(map(_price_kernels, runs, bare)), axis=1)
        self._counts = np.array([costs[0].counts for costs in bare])[self._run].T
        self._engine = np.array([ENGINES.index(run.engine) for run in self._published])[self._run]
        overlaps = [run.engine_config().overlap for run in self._published]
        self._overlaps = np.array(overlaps)[self._run]

    def solve(self, seen: Sequence[bool]) -> dict[str, Overhead]:
        """Return each engine's overheads. No measurement of a run that is not `seen` is read."""
        published = self._published
        chosen = [
            index for index, run in enumerate(published) if run.is_for_fitting and seen[index]
        ]
        runs = [published[index] for index in chosen]
        weights = np.sqrt(_weights(runs))
        latencies_ms = np.array([run.latency_ms for run in runs])
        has_ttft = np.array([run.has_known_protocol for run in runs])
        ttfts_ms = np.array([run.ttft_ms for run in runs if run.has_known_protocol])

        def residuals(multiples: Floats) -> Floats:
            latency_ms, ttft_ms = self.predict(_overheads(multiples))[:, chosen]
            latency_errors = np.log(latency_ms / latencies_ms) / USUAL_LATENCY_ERROR
            ttft_errors = np.log(ttft_ms[has_ttft] / ttfts_ms) / USUAL_TTFT_ERROR
            own = multiples[len(SHARED) :].reshape(len(ENGINES), -1)
            parts = (
                weights * _damped(latency_errors),
                weights[has_ttft] * _damped(ttft_errors),
                PULL_TOGETHER * (own - own.mean(axis=0)).ravel(),
                PULL_TO_START * (multiples - 1),
            )
            return np.concatenate(parts)

        multiples = _minimise(residuals)
        return dict(zip(ENGINES, _overheads(multiples), strict=True))

    def predict(self, by_engine: Sequence[Overhead]) -> Floats:
        """Return [latency and TTFT, runs] in ms, adding overheads as `CostModel.price` does."""
        overhead = Overhead._make(np.array(by_engine).T[:, self._engine])
        counts = Counts._make(self._counts)
        spread = by_engine[0].expert_spread
        shares = [np.interp(spread, SPREADS, corner) for corner in np.eye(len(SPREADS))]
        device_s = shares @ self._kernels_s
        device_s += overhead.per_sample * self._samples
        device_s += overhead.per_expert_layer * counts.expert_layers
        device_s += overhead.per_exchange * counts.exchanges
        device_s = np.maximum(device_s, self._is_eager * overhead.per_launch * counts.kernels)
        host_s = overhead.per_step + overhead.per_layer * counts.layers
        host_s += overhead.per_sequence * self._spans
        seconds = np.where(self._overlaps, np.maximum(host_s, device_s), host_s + device_s)

        latency_s = np.bincount(self._run, seconds * self._latency_weights)
        ttft_s = np.bincount(self._run, seconds * self._ttft_weights) - TURNAROUND
        return 1000 * np.array([latency_s, ttft_s])


def _minimise(residuals: Callable[[Floats], Floats]) -> Floats:
    """Solve from several launch times, since one too short to hold up a step has no gradient."""
    start = np.ones(len(SHARED) + len(ENGINES) * len(OF_EACH_ENGINE))
    lower = np.zeros_like(start)
    upper = np.full_like(start, np.inf)
    lower[SHARED.index("expert_spread")] = SPREADS[0]
    upper[SHARED.index("expert_spread")] = SPREADS[-1]
    solutions = []
    for multiple in (1, 2, 4):
        start[SHARED.index("per_launch")] = multiple
        solutions.append(least_squares(residuals, start, bounds=(lower, upper), ftol=1e-4))
    best = min(solutions, key=lambda solution: solution.cost)
    return np.where(best.x < 0.05, 0.0, best.x)


def _bare_costs(runs: Sequence[ScheduledRun]) -> Iterator[list[CostModel]]:
    """Yield each run's cost models without overheads, one for each of the SPREADS."""
    shared = {}
    for run, spec, *_ in runs:
        if (deployment := run.deployment()) not in shared:
            hardware = load_hardware(run.hardware)
            overheads = [Overhead(expert_spread=spread) for spread in SPREADS]
            shared[deployment] = [run.costs(spec, hardware, each) for each in overheads]
        yield shared[deployment]


def _price_kernels(run: ScheduledRun, by_spread: Sequence[CostModel]) -> Floats:
    """Return the kernels' seconds as [SPREADS, kinds]."""
    distinct = by_spread if by_spread[0].counts.expert_layers else by_spread[:1]
    seconds = [[costs.price(work).seconds for work in run.kinds] for costs in distinct]
    return np.broadcast_to(seconds, (len(SPREADS), len(run.kinds)))


def _overheads(multiples: Floats) -> list[Overhead]:
    """Build overheads from multiples of START: the shared ones, and then each engine's own."""
    shared = multiples[: len(SHARED)].tolist()
    overheads = []
    for own in multiples[len(SHARED) :].reshape(len(ENGINES), -1).tolist():
        named = zip(SHARED + OF_EACH_ENGINE, shared + own, strict=True)
        values = {name: multiple * getattr(START, name) for name, multiple in named}
        overheads.append(Overhead(turnaround=TURNAROUND, **values))
    return overheads


def _weights(runs: Sequence[PublishedRun]) -> Floats:
    """Weigh the runs. Those of one GPU, model and engine err alike, so n count as the root of n."""
    groups = [(run.hardware, run.known_model, run.engine, run.is_closed_loop) for run in runs]
    sizes = Counter(groups)
    trust = np.array([KNOWN_PROTOCOL_WEIGHT if run.has_known_protocol else 1 for run in runs])
    return np.asarray(trust / np.sqrt([sizes[group] for group in groups]))


def _damped(errors: Floats) -> Floats:
    """Return residuals whose squares are Cauchy's loss."""
    return np.asarray(np.sign(errors) * np.sqrt(np.log1p(errors**2)))
