"""Commits many decode steps of a simulation at once, with the same records as one by one.

While every running request decodes, and none joins or leaves, the scheduler has no choice to make.
This copy of its rules exists for speed, which docs/simulator.md measures, and a test holds the two
to the same records.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from batchline.engine import Engine, Launched
from batchline.scheduling.kv_cache import KvCacheManager
from batchline.scheduling.plan import Load, Plan
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler
from batchline_lab.simulation.executor import SimulatedExecutor

Cost = tuple[float, float, float, float]  # the fields of a `StepCost`
Timeline = tuple["array[float]", "array[float]", "array[float]"]  # starts, model_s and ends


class FastForwarded(NamedTuple):
    """Holds what the records need of the steps that were committed at once."""

    starts: "array[float]"
    model_s: "array[float]"
    cached: list[int]  # each running request's tokens before the first step
    blocks_in_use: list[int]  # during each step
    waiting: int
    finished: list[Request]  # in the last step
    first_load: Load | None = None  # of a first step that was already in flight


def can_fast_forward(engine: Engine) -> bool:
    """Return whether nothing watches single steps, and a decode's cost follows from its keys."""
    scheduler = engine.scheduler
    executor = engine.executor
    if type(executor) is not SimulatedExecutor or executor.cascade or not executor.costs.is_uniform:
        return False
    hooks = scheduler.hooks
    config = scheduler.config
    is_plain = type(scheduler) is Scheduler and type(scheduler.kv_cache) is KvCacheManager
    has_hooks = hooks.sets_budget or hooks.reorders or hooks.observes
    return is_plain and not (has_hooks or config.prefix_caching or config.max_lookahead)


def fast_forward(
    engine: Engine, next_arrival: float, send_arrivals: Callable[[], bool]
) -> FastForwarded | None:
    """Run every decode step that is planned before `next_arrival`, if there is one.

    Under overlap the step after them is planned before they end. So `send_arrivals` must add the
    requests that are due by then, and return whether more will come.
    """
    scheduler = engine.scheduler
    executor = engine.executor
    assert isinstance(executor, SimulatedExecutor)
    first = engine.in_flight
    max_steps = _count_decode_steps(scheduler, in_flight=engine.overlap)
    if not max_steps or (first and first.plan.load.preemptions):
        return None
    running = list(scheduler.running)
    cached = [request.num_computed for request in running]
    waiting = len(scheduler.waiting)
    rows = len(running)

    if first is None:
        costs = islice(executor.costs.decodes(rows, keys=sum(cached)), max_steps)
        starts, model_s, ends = _run_in_turn(executor, costs, until=next_arrival)
        blocks_in_use = _schedule(scheduler, len(starts))
    else:
        costs = islice(executor.costs.decodes(rows, keys=sum(cached) + rows), max_steps - 1)
        starts, model_s, ends = _run_overlapped(executor, costs, next_arrival, in_flight=first)
        blocks_in_use = _schedule(scheduler, len(starts) - 1)
        blocks_in_use.insert(0, first.plan.load.blocks_in_use)
        model_s[-1] += engine.replace_step_in_flight(executor.busy_until, send_arrivals())
        ends.append(engine.clock.now())
        scheduler.commit(Plan(spans=()), results=(), now=ends[-1])  # retires the first step's plan

    finished = _commit(scheduler, running, ends)
    first_load = first.plan.load if first else None
    return FastForwarded(starts, model_s, cached, blocks_in_use, waiting, finished, first_load)


def _count_decode_steps(scheduler: Scheduler, in_flight: bool) -> int:
    """Return how many steps of decodes alone are sure to follow, unless a request arrives.

    With `in_flight`, the first of them must be the one uncommitted plan. Without, there is none.
    """
    running = scheduler.running
    if not running or (scheduler.waiting and len(running) < scheduler.config.slots):
        return 0
    for request in reversed(running):  # the youngest is the likeliest to be in its prompt
        computed = request.num_computed
        is_on_newest = computed == request.num_tokens - 1 >= request.max_computed
        if not (is_on_newest and request.output) or request.stops_at is not None:
            return 0
        if request.num_scheduled != computed + in_flight:
            return 0
    # As many are scheduled as committed, so a plan made ahead of the last one evicts nobody.
    steps = scheduler.kv_cache.free_blocks // len(running) * scheduler.kv_cache.block_size
    return min(steps, *[request.max_length - request.num_tokens for request in running])


def _run_in_turn(executor: SimulatedExecutor, costs: Iterable[Cost], until: float) -> Timeline:
    """Run one step after another, and at least one, until that time."""
    now = executor.clock.now()
    starts, model_s, ends = array("d"), array("d"), array("d")
    for seconds, _, flops, bytes_read in costs:
        executor.useful_flops += flops
        executor.bytes_read += bytes_read
        starts.append(now)
        model_s.append((now + seconds) - now)
        now += seconds
        ends.append(now)
        if now >= until:
            break
    executor.busy_until = now
    executor.clock.wait_until(now)
    return starts, model_s, ends


def _run_overlapped(
    executor: SimulatedExecutor, costs: Iterable[Cost], until: float, in_flight: Launched
) -> Timeline:
    """Follow the step in flight with more steps, until that time.

    The last stays in flight, so it has no end yet, and its `model_s` lacks the wait for it.
    """
    now = executor.clock.now()
    busy_until = executor.busy_until
    starts = array("d", [in_flight.start])
    model_s = array("d", [in_flight.submitted - in_flight.start])
    ends = array("d")
    for seconds, host_s, flops, bytes_read in costs:
        executor.useful_flops += flops
        executor.bytes_read += bytes_read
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
    executor.busy_until = busy_until
    executor.clock.wait_until(now)
    return starts, model_s, ends


def _schedule(scheduler: Scheduler, steps: int) -> list[int]:
    """Schedule `steps` more decodes of each request, and return the blocks in use during each."""
    if not steps:
        return []
    kv_cache = scheduler.kv_cache
    taken = [0] * steps
    taken[0] = scheduler.pool.num_in_use
    for request in scheduler.running:
        if (spare := request.num_slots - request.num_scheduled) < steps:
            growing = range(spare, steps, kv_cache.block_size)
            kv_cache.add_blocks(request, len(growing))
            for step in growing:
                taken[step] += 1
        request.num_scheduled += steps
    return list(accumulate(taken))


def _commit(
    scheduler: Scheduler, requests: Sequence[Request], ends: "array[float]"
) -> list[Request]:
    """Give each request a token at each of `ends`, and return those that this finishes."""
    steps = len(ends)
    tokens = [0] * steps
    finished = []
    for request in requests:
        request.output += tokens
        request.token_times += ends
        request.num_tokens += steps
        request.num_computed += steps
        if request.num_tokens == request.max_length:
            scheduler.limits.finish_at_limit(request)
            scheduler.abort(request)  # it keeps its finish reason
            finished.append(request)
    return finished
