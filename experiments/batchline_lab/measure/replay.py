"""Feeds a workload to an engine at its arrival times, on the engine's clock, real or virtual."""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline import SamplingParams
from batchline.engine import Engine
from batchline.scheduling import Request
from batchline_lab.measure.clients import Clients, NextTurn
from batchline_lab.measure.records import (
    BatchLog,
    Columns,
    SlotLog,
    StepLog,
    request_columns,
    token_gaps_ms,
)
from batchline_lab.simulation.fast_forward import can_fast_forward, fast_forward
from batchline_lab.workloads.build import Item
from batchline_lab.workloads.prompts import SyntheticPrompt


class Run(NamedTuple):
    requests: Columns
    steps: Columns
    slots: Columns
    batches: Columns
    gaps_ms: NDArray[np.float64]
    unservable: int  # failed under any scheduler setting: failed in the trace, or beyond the model


def replay(
    engine: Engine,
    items: Sequence[Item],
    vocab: int,
    concurrency: int | None = None,
    closed_loop: bool = False,
    turnaround_s: float = 0.0,
    stated_max_tokens: int | None = None,
    on_finish: Callable[[Request], None] = lambda _: None,
) -> Run:
    """At most `concurrency` requests are open.

    In a closed loop, a client's next request arrives `turnaround_s` after its answer.
    With `stated_max_tokens` every request claims that, and ends as if it had met an end token.
    """
    scheduler = engine.scheduler
    requests = _make_requests(items, scheduler.limits.context, vocab)
    if stated_max_tokens is not None:
        _hide_lengths(requests, stated_max_tokens)
    servable = [request for request in requests if not request.error]
    next_turns = {
        earlier: NextTurn(request, item.think_s)
        for earlier, request, item in zip(requests, requests[1:], items[1:], strict=False)
        if item.think_s is not None
    }
    openings = [request for request in servable if items[request.id].think_s is None]
    clients = Clients(openings, next_turns, concurrency, closed_loop, turnaround_s)
    origin = engine.clock.now()
    for request in requests:
        request.arrival += origin
    steps = StepLog(origin, scheduler.config.block_size)
    slots = SlotLog()
    batches = BatchLog()
    may_skip = can_fast_forward(engine)
    if may_skip and scheduler.config.policy == "continuous" and not next_turns:
        for request in requests:  # nothing reads their tokens, and drawing them takes time
            request.prompt = range(request.prompt_length)

    def send_arrivals() -> bool:
        clients.send_what_is_due(engine)
        return clients.next_arrival() < math.inf

    clients.send_what_is_due(engine)
    while clients.have_more() or engine.has_work():
        next_arrival = clients.next_arrival()
        finished: list[Request] = []
        if (
            may_skip
            and slots.is_full
            and (steady := fast_forward(engine, next_arrival, send_arrivals))
        ):
            steps.add_steady(steady)
            batches.add_steady(steady)
            finished = steady.finished
        elif step := engine.step(more_arrivals=next_arrival < math.inf):
            steps.add(step)
            slots.add(step, scheduler.running)
            batches.add(step)
            finished = [request for request in step.updated if request.finish_reason]
        else:
            engine.wait_for_work(next_arrival)
        for request in finished:
            clients.receive(request)
            on_finish(request)
        clients.send_what_is_due(engine)

    return Run(
        requests=request_columns(requests, origin),
        steps=steps.columns(),
        slots=slots.columns(),
        batches=batches.columns(),
        gaps_ms=token_gaps_ms(requests),
        unservable=len(requests) - len(servable),
    )


def _make_requests(items: Sequence[Item], context: int, vocab: int) -> list[Request]:
    @cache
    def greedy(tokens: int) -> SamplingParams:
        return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)

    requests = []
    history = 0  # tokens of the conversation so far
    for index, item in enumerate(items):
        if item.think_s is not None:
            item = item._replace(prompt=array("i", [0]) * history + array("i", item.prompt[:]))
        history = min(context, len(item.prompt) + item.output_len)
        error = _why_unservable(item, context, vocab)
        request = Request(
            id=index,
            prompt=item.prompt,
            params=greedy(max(1, item.output_len)),
            arrival=item.arrival,
            finish_reason="rejected" if error else None,
            error=error,
        )
        requests.append(request)
    return requests


def _hide_lengths(requests: Sequence[Request], stated_max_tokens: int) -> None:
    def ends_at(output: list[int], length: int) -> Callable[[int], bool]:
        return lambda _: len(output) == length

    params = SamplingParams(max_tokens=stated_max_tokens, temperature=0, ignore_eos=True)
    for request in requests:
        request.stops_at = ends_at(request.output, request.params.max_tokens)
        request.params = params


def _why_unservable(item: Item, context: int, vocab: int) -> str | None:
    prompt = item.prompt
    if item.output_len == 0 or len(prompt) == 0:
        return "no prompt or no output in the trace"
    if len(prompt) + item.output_len > context:
        return f"prompt and output exceed the context of {context} tokens"
    if (
        not isinstance(prompt, SyntheticPrompt | array)
        and not 0 <= min(prompt) <= max(prompt) < vocab
    ):
        return f"a token id is outside the vocabulary of {vocab}"
    return None
