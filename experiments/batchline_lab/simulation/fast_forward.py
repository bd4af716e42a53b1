"""Runs a simulated engine's steady steps without planning each. The results are the same."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from batchline.engine import Engine
from batchline.scheduling.plan import Load, Plan
from batchline.scheduling.request import Request
from batchline.scheduling.steady import can_be_steady, commit_steady, schedule_steady, steady_steps
from batchline_lab.simulation.executor import SimulatedExecutor


class SteadySteps(NamedTuple):
    starts: "array[float]"
    model_s: "array[float]"
    cached: list[int]  # each running request's tokens before the first step
    blocks_in_use: list[int]  # during each step
    waiting: int
    finished: list[Request]  # in the last step
    first_load: Load | None = None  # of a first step that was already in flight


def can_fast_forward(engine: Engine) -> bool:
    executor = engine.executor
    is_simulated = type(executor) is SimulatedExecutor and executor.prices_decodes_by_keys
    return is_simulated and can_be_steady(engine.scheduler)


def fast_forward(
    engine: Engine, next_arrival: float, send_arrivals: Callable[[], bool]
) -> SteadySteps | None:
    """Run every steady step that is planned before `next_arrival`, if there is one.

    Under overlap the step after them is planned before they end. So `send_arrivals` must add the
    requests that are due by then, and return whether more will come.
    """
    scheduler = engine.scheduler
    executor = engine.executor
    assert isinstance(executor, SimulatedExecutor)
    first = engine.in_flight
    max_steps = steady_steps(scheduler, in_flight=engine.overlap)
    if not max_steps or (first and first.plan.load.preemptions):
        return None
    running = list(scheduler.running)
    cached = [request.num_computed for request in running]
    waiting = len(scheduler.waiting)

    if first is None:
        starts, model_s, ends = executor.run_decodes(cached, max_steps, until=next_arrival)
        blocks_in_use = schedule_steady(scheduler, len(starts))
    else:
        starts, model_s, ends = executor.overlap_decodes(
            cached=cached,
            max_steps=max_steps,
            until=next_arrival,
            start=first.start,
            submitted=first.submitted,
        )
        blocks_in_use = schedule_steady(scheduler, len(starts) - 1)
        blocks_in_use.insert(0, first.plan.load.blocks_in_use)
        model_s[-1] += engine.replace_step_in_flight(executor.busy_until, send_arrivals())
        ends.append(engine.clock.now())
        scheduler.commit(Plan(spans=()), results=(), now=ends[-1])  # retires the first step's plan

    finished = commit_steady(scheduler, running, token=0, ends=ends)
    first_load = first.plan.load if first else None
    return SteadySteps(starts, model_s, cached, blocks_in_use, waiting, finished, first_load)
