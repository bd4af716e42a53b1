"""Steps an LLM on its own thread, and hands each request's outputs to the event loop."""

import asyncio
import logging
import queue
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from batchline.llm import LLM, RequestOutput
from batchline.runtime.executor import warm_up
from batchline.scheduling.scheduler import Scheduler
from batchline.serving.inputs import EngineInput
from batchline.serving.protocol import ApiError

BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

# The longest wait beside a queue that is not being admitted: a drain may begin meanwhile.
POLL_S = 0.005


class Metrics:
    """The server's Prometheus metrics, in a registry of their own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        memory = scheduler.kv_cache
        self._gauge("requests_waiting", "Requests in the queue", lambda: len(scheduler.waiting))
        self._gauge("requests_running", "Requests that hold a slot", lambda: len(scheduler.running))
        self._gauge(
            "kv_blocks_in_use",
            "KV blocks held by requests",
            lambda: memory.num_blocks - memory.free_blocks,
        )
        self._gauge("kv_blocks", "KV blocks in the pool", lambda: memory.num_blocks)
        self.ttft = self._histogram("ttft_seconds", "Time to first token")
        self.itl = self._histogram("itl_seconds", "Time between tokens")
        self.finished = Counter(
            name="batchline_requests_finished",
            documentation="Requests ended",
            labelnames=["reason"],
            registry=self.registry,
        )

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"batchline_{name}", meaning, registry=self.registry).set_function(read)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"batchline_{name}", meaning, buckets=BUCKETS_S, registry=self.registry)


@dataclass(eq=False)
class Ticket:
    """One prompt on its way through the engine.

    Outputs are cumulative, so only the latest is kept, and a slow reader holds up nobody.
    """

    input: EngineInput
    changed: asyncio.Event  # shared by the tickets of one HTTP request
    last_event: float = field(default_factory=time.perf_counter)
    request_id: int | None = None
    latest: RequestOutput | None = None


class AsyncEngine:
    """An LLM that only its own thread changes, on commands from the event loop."""

    def __init__(self, load: Callable[[], LLM], max_queue: int) -> None:
        # Each thread that uses torch gets OpenMP workers of its own, and with more workers than
        # cores they all sleep between operations. So one thread loads, warms up and runs the steps.
        self._thread = ThreadPoolExecutor(1, "batchline-engine")
        self.llm = self._thread.submit(load).result()
        self.metrics = Metrics(self.llm.engine.scheduler)
        self.failure: ApiError | None = None
        self.draining = False
        self.max_open = self.llm.config.slots + max_queue
        self._ended_by: ApiError | None = None
        self._open: set[Ticket] = set()  # only the event loop uses it
        self._tickets: dict[int, Ticket] = {}  # only the engine's thread uses it
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def warm_up(self) -> None:
        self._thread.submit(warm_up, self.llm.executor, self.llm.engine.drafter).result()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.submit(self._work)

    def stop(self) -> None:
        """Stop the engine's thread, and wait for the step in progress to end."""
        self._commands.put(None)
        self._thread.shutdown()

    def end_requests(self, error: ApiError) -> None:
        """End every unfinished request with this error, and refuse new ones."""
        self._ended_by = error
        for ticket in self._open:
            ticket.changed.set()

    def check_capacity(self, prompts: int = 1) -> None:
        """Raise an `ApiError` unless this many more prompts can be queued."""
        if self._ended_by:
            raise ApiError(503, str(self._ended_by), code=self._ended_by.code)
        if len(self._open) + prompts > self.max_open:
            message = f"the queue is full: {len(self._open)} of {self.max_open} requests are open"
            raise ApiError(429, message, code="queue_full")

    def submit(self, inputs: Sequence[EngineInput]) -> list[Ticket]:
        """Queue all of these prompts, or none if they do not all fit."""
        self.check_capacity(len(inputs))
        changed = asyncio.Event()
        tickets = [Ticket(each, changed) for each in inputs]
        self._open.update(tickets)
        for ticket in tickets:
            self._commands.put(partial(self._add, ticket))
        return tickets

    async def outputs(self, tickets: Sequence[Ticket]) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Yield each new output with its ticket's index. Leaving early aborts the unfinished."""
        changed = tickets[0].changed
        unfinished: dict[int, RequestOutput | None] = dict.fromkeys(range(len(tickets)))
        try:
            while unfinished:
                await changed.wait()
                changed.clear()
                ended_by = self._ended_by  # read first, so that what came before it is still sent
                for index, given in list(unfinished.items()):
                    output = tickets[index].latest
                    if output is None or output is given:
                        continue
                    unfinished[index] = output
                    if output.finish_reason:
                        del unfinished[index]
                    yield index, output
                if ended_by and unfinished:
                    raise ended_by
        finally:
            self.abort(tickets)

    def abort(self, tickets: Sequence[Ticket]) -> None:
        for ticket in self._open.intersection(tickets):
            self._commands.put(partial(self._abort, ticket))

    def _deliver(self, updates: list[tuple[Ticket, RequestOutput]], now: float) -> None:
        for ticket, output in updates:
            seen = len(ticket.latest.token_ids) if ticket.latest else 0
            for index in range(seen, len(output.token_ids)):
                histogram = self.metrics.itl if index else self.metrics.ttft
                histogram.observe(now - ticket.last_event)
                ticket.last_event = now
            ticket.latest = output
            ticket.changed.set()
            if output.finish_reason:
                self.metrics.finished.labels(output.finish_reason).inc()
                self._open.discard(ticket)

    def _fail(self, error: BaseException) -> None:
        self.failure = ApiError(500, f"the engine failed: {type(error).__name__}: {error}")
        self.end_requests(self.failure)
        self._open.clear()

    # The rest runs on the engine's thread.

    def _work(self) -> None:
        try:
            while self._run_commands():
                self._publish(self.llm.step(more_arrivals=not self.draining))
            self.llm.engine.discard_step_in_flight()
        except BaseException as error:
            logging.getLogger("batchline").exception("the engine failed")
            self._loop.call_soon_threadsafe(self._fail, error)

    def _run_commands(self) -> bool:
        """Run the queued commands, waiting for one if the engine is idle. Return False on stop."""
        timeout_s = None
        if self.llm.has_unfinished_requests():
            idle_s = self.llm.engine.seconds_until_work(more_arrivals=not self.draining)
            timeout_s = min(idle_s, POLL_S)
        with suppress(queue.Empty):
            command = self._commands.get(timeout=timeout_s)
            while command is not None:
                command()
                command = self._commands.get_nowait()
            return False
        return True

    def _add(self, ticket: Ticket) -> None:
        prompt, params, chat = ticket.input
        ticket.request_id = self.llm.add_request(prompt, params, chat=chat)
        self._tickets[ticket.request_id] = ticket

    def _abort(self, ticket: Ticket) -> None:
        if ticket.request_id is not None and (output := self.llm.abort(ticket.request_id)):
            self._publish([output])

    def _publish(self, outputs: list[RequestOutput]) -> None:
        updates = [(self._tickets[output.request_id], output) for output in outputs]
        for output in outputs:
            if output.finish_reason:
                del self._tickets[output.request_id]
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates, time.perf_counter())
