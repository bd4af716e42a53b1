import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from batchline.clock import VirtualClock
from batchline.config import EngineConfig
from batchline.engine import Engine, Executed
from batchline.scheduling import make_scheduler
from batchline.scheduling.plan import Plan, SpanResult
from batchline.scheduling.shared_prefixes import CascadeRule
from batchline.spec.cache_layout import cache_layout
from batchline_lab.simulation.cascade import cascade_work
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.speculation import Speculation, simulated_drafter

NO_TOKEN = SpanResult()
TOKEN_ZERO = SpanResult(tokens=(0,))


class Utilisation(NamedTuple):
    """Shares of the data sheet's peaks."""

    flops: float
    bandwidth: float


@dataclass(slots=True)
class SimulatedStep:
    plan: Plan
    end: float
    clock: VirtualClock

    def result(self) -> Executed:
        self.clock.wait_until(self.end)
        return Executed(zero_tokens(self.plan))


class Timeline(NamedTuple):
    """Consecutive steps' times, as `Engine.step` would record them."""

    starts: "array[float]"
    model_s: "array[float]"
    ends: "array[float]"


class SimulatedExecutor:
    """Computes nothing: a step takes the time that it would cost, and every token is 0."""

    def __init__(
        self,
        costs: CostModel,
        clock: VirtualClock,
        overlap: bool = False,
        cascade: CascadeRule | None = None,
    ) -> None:
        self.costs = costs
        self.clock = clock
        self._overlap = overlap
        self._cascade = cascade
        self.busy_until = -math.inf
        self._useful_flops = 0.0
        self._bytes_read = 0.0

    def submit(self, plan: Plan) -> SimulatedStep:
        shared = cascade_work(plan.spans, self._cascade) if self._cascade else None
        cost = self.costs.step(plan.spans, shared)
        # Under overlap the host does its share now, while the device is on the step before.
        ahead_s = cost.host_seconds if self._overlap else 0.0
        self.clock.wait_until(self.clock.now() + ahead_s)
        self.busy_until = max(self.busy_until, self.clock.now()) + (cost.seconds - ahead_s)
        self._useful_flops += cost.useful_flops
        self._bytes_read += cost.bytes_read
        return SimulatedStep(plan, self.busy_until, self.clock)

    @property
    def prices_decodes_by_keys(self) -> bool:
        """Their number and the sum of their contexts are then all that matters."""
        return self._cascade is None and self.costs.is_uniform

    def run_decodes(self, cached: Sequence[int], max_steps: int, until: float) -> Timeline:
        """Run one step after another, and at least one, until that time."""
        now = self.clock.now()
        starts, model_s, ends = timeline = Timeline(array("d"), array("d"), array("d"))
        costs = self.costs.decodes(rows=len(cached), keys=sum(cached))
        for seconds, _, flops, bytes_read in islice(costs, max_steps):
            self._useful_flops += flops
            self._bytes_read += bytes_read
            starts.append(now)
            model_s.append((now + seconds) - now)
            now += seconds
            ends.append(now)
            if now >= until:
                break
        self.busy_until = now
        self.clock.wait_until(now)
        return timeline

    def overlap_decodes(
        self, cached: Sequence[int], max_steps: int, until: float, start: float, submitted: float
    ) -> Timeline:
        """Follow the step in flight, which has that `start` and `submitted`, with more like it.

        The last stays in flight, so it has no end yet, and its `model_s` lacks the wait for it.
        """
        now = self.clock.now()
        busy_until = self.busy_until
        starts = array("d", [start])
        model_s = array("d", [submitted - start])
        ends = array("d")
        costs = self.costs.decodes(rows=len(cached), keys=sum(cached) + len(cached))
        for seconds, host_s, flops, bytes_read in islice(costs, max_steps - 1):
            self._useful_flops += flops
            self._bytes_read += bytes_read
            starts.append(now)
            submitted = now + host_s
            end = busy_until if busy_until > submitted else submitted  # of the step before
            model_s[-1] += end - submitted
            model_s.append(submitted - now)
            ends.append(end)
            busy_until = end + (seconds - host_s)
            now = end
            if now >= until:
                break
        self.busy_until = busy_until
        self.clock.wait_until(now)
        return Timeline(starts, model_s, ends)

    def utilisation(self, seconds: float) -> Utilisation:
        return Utilisation(
            flops=self._useful_flops / (seconds * self.costs.peak_flops),
            bandwidth=self._bytes_read / (seconds * self.costs.hardware.peak_bandwidth),
        )


def zero_tokens(plan: Plan) -> list[SpanResult]:
    if plan.room:
        return [SpanResult(tokens=(0,) * len(span.sampled)) for span in plan.spans]
    return [NO_TOKEN if span.sample_at is None else TOKEN_ZERO for span in plan.spans]


def simulated_engine(
    config: EngineConfig, costs: CostModel, speculation: Speculation | None = None
) -> Engine:
    clock = VirtualClock()
    windows = cache_layout(costs.spec, config.frees_blocks).windows
    scheduler = make_scheduler(
        config,
        num_blocks=costs.count_blocks(config, speculation.draft_costs if speculation else None),
        max_model_len=costs.spec.usable_context(config.max_model_len),
        windows=windows,
    )
    overlap = config.overlaps(costs.hardware.overlaps)
    cascade = None
    if config.cascade:
        cascade = costs.cascade_rule(config.block_size)._replace(layer_groups=len(windows))
    executor = SimulatedExecutor(costs, clock, overlap, cascade)
    drafter = simulated_drafter(config, speculation, clock) if speculation else None
    return Engine(scheduler, executor, clock, overlap=overlap, drafter=drafter)
