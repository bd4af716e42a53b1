"""Feeds a workload to an engine at its arrival times, on the engine's clock, real or virtual."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline import SamplingParams
from batchline.checks import SettingError
from batchline.engine import Engine
from batchline.scheduling import Request
from batchline_lab.measure.records import Columns, SlotLog, StepLog, request_columns
from batchline_lab.workloads.build import Item
from batchline_lab.workloads.prompts import SyntheticPrompt


class Run(NamedTuple):
    requests: Columns
    steps: Columns
    slots: Columns
    gaps_ms: NDArray[np.float64]
    unservable: int  # failed under any scheduler setting: failed in the trace, or beyond the model


def replay(
    engine: Engine,
    items: Sequence[Item],
    vocab: int,
    concurrency: int | None = None,
    closed_loop: bool = False,
    on_finish: Callable[[], None] = lambda: None,
) -> Run:
    """At most `concurrency` requests are open. In a closed loop one arrives when its client becomes free."""
    scheduler, clock = engine.scheduler, engine.clock
    requests = _make_requests(items, scheduler.max_model_len, vocab)
    pending = deque(request for request in requests if not request.error)
    unservable, free_clients = len(requests) - len(pending), concurrency or math.inf
    origin = freed_at = clock.now()
    for request in requests:
        request.arrival += origin
    steps, slots = StepLog(origin, scheduler.config.block_size), SlotLog()

    while pending or scheduler.has_work():
        while pending and free_clients and pending[0].arrival <= clock.now():
            request = pending.popleft()
            request.arrival = freed_at if closed_loop else request.arrival
            scheduler.add(request)
            free_clients -= request.finish_reason is None
        more_arrivals = bool(pending and free_clients)
        if step := engine.step(more_arrivals):
            steps.add(step)
            slots.add(step, scheduler.running)
            for request in step.updated:
                if request.finish_reason:
                    free_clients, freed_at = free_clients + 1, request.token_times[-1]
                    on_finish()
        elif pending or scheduler.has_work():
            wake = min(
                pending[0].arrival if more_arrivals else math.inf,
                scheduler.admission_time(more_arrivals),
            )
            if wake == math.inf:
                raise SettingError(
                    f"policy={scheduler.config.policy} will never admit the requests that are left"
                )
            clock.wait_until(wake)
    columns, gaps = request_columns(requests, origin)
    return Run(columns, steps.columns(), slots.columns(), gaps, unservable)


def _make_requests(items: Sequence[Item], context: int, vocab: int) -> list[Request]:
    @cache
    def greedy(tokens: int) -> SamplingParams:
        return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)

    requests = []
    for index, (arrival, prompt, output_len) in enumerate(items):
        request = Request(index, prompt, greedy(max(1, output_len)), arrival)
        if output_len == 0 or len(prompt) == 0:
            request.error = "no prompt or no output in the trace"
        elif len(prompt) + output_len > context:
            request.error = f"prompt and output exceed the context of {context} tokens"
        elif (
            not isinstance(prompt, SyntheticPrompt) and not 0 <= min(prompt) <= max(prompt) < vocab
        ):
            request.error = f"a token id is outside the vocabulary of {vocab}"
        request.finish_reason = "rejected" if request.error else None
        requests.append(request)
    return requests
