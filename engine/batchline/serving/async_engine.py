"""Steps an LLM on its own thread, and hands each request's outputs to the event loop."""

import asyncio
import logging
import queue
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from batchline.llm import LLM, RequestOutput
from batchline.sampling_params import SamplingParams
from batchline.serving.errors import ApiError
from batchline.serving.metrics import Metrics

# The longest wait beside a queue that is not being admitted: a drain may begin meanwhile.
POLL_S = 0.005


@dataclass(eq=False)
class Ticket:
    """Outputs are cumulative, so only the latest is kept: a slow reader holds up nobody."""

    prompt: list[int]
    params: SamplingParams
    last_event: float = field(default_factory=time.perf_counter)
    request_id: int | None = None
    latest: RequestOutput | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncEngine:
    """Only the engine's thread changes the LLM. The event loop sends it commands."""

    def __init__(self, load: Callable[[], LLM], max_queue: int) -> None:
        # Each thread that uses torch gets OpenMP workers of its own, and with more workers than
        # cores they all sleep between operations. So one thread loads, warms up and runs the steps.
        self._thread = ThreadPoolExecutor(1, "batchline-engine")
        self.llm = self._thread.submit(load).result()
        self.metrics = Metrics(self.llm.engine.scheduler)
        self.failure: ApiError | None = None
        self.draining = False
        self._most_open = self.llm.config.slots + max_queue
        self._open: set[Ticket] = set()  # the event loop's
        self._tickets: dict[int, Ticket] = {}  # the engine thread's
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def warm_up(self) -> None:
        self._thread.submit(self.llm.executor.warm_up).result()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.submit(self._work)

    def stop(self) -> None:
        """Returns when the step in progress has ended."""
        self._commands.put(None)
        self._thread.shutdown()

    def check_room(self) -> None:
        if self.failure:
            raise ApiError(503, str(self.failure))
        if len(self._open) >= self._most_open:
            message = f"the queue is full: {self._most_open} requests are open"
            raise ApiError(429, message, code="queue_full")

    def submit(self, prompt: list[int], params: SamplingParams) -> Ticket:
        self.check_room()
        ticket = Ticket(prompt, params)
        self._open.add(ticket)
        self._commands.put(lambda: self._add(ticket))
        return ticket

    async def outputs(self, ticket: Ticket) -> AsyncIterator[RequestOutput]:
        """Ends with a finished output. Leaving it early aborts the request."""
        try:
            while True:
                await ticket.changed.wait()
                ticket.changed.clear()
                output = ticket.latest
                if output is None or (self.failure and not output.finish_reason):
                    raise self.failure or ApiError(500, "the engine stopped")
                yield output
                if output.finish_reason:
                    return
        finally:
            self.abort(ticket)

    def abort(self, ticket: Ticket) -> None:
        if ticket in self._open:
            self._commands.put(lambda: self._abort(ticket))

    def _deliver(self, news: list[tuple[Ticket, RequestOutput]], now: float) -> None:
        for ticket, output in news:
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
        while self._open:
            self._open.pop().changed.set()

    # The rest runs on the engine's thread.

    def _work(self) -> None:
        try:
            while self._obey_commands():
                self._publish(self.llm.step(more_arrivals=not self.draining))
            self.llm.engine.discard_step_in_flight()
        except BaseException as error:
            logging.getLogger("batchline").exception("the engine failed")
            self._loop.call_soon_threadsafe(self._fail, error)

    def _obey_commands(self) -> bool:
        """Waits for one only if there is nothing to run. False when told to stop."""
        patience = None
        if self.llm.has_unfinished_requests():
            idle_s = self.llm.engine.seconds_until_work(more_arrivals=not self.draining)
            patience = min(idle_s, POLL_S)
        with suppress(queue.Empty):
            command = self._commands.get(timeout=patience)
            while command is not None:
                command()
                command = self._commands.get_nowait()
            return False
        return True

    def _add(self, ticket: Ticket) -> None:
        ticket.request_id = self.llm.add_request(ticket.prompt, ticket.params)
        self._tickets[ticket.request_id] = ticket

    def _abort(self, ticket: Ticket) -> None:
        if ticket.request_id is not None and (output := self.llm.abort(ticket.request_id)):
            self._publish([output])

    def _publish(self, outputs: list[RequestOutput]) -> None:
        news = [(self._tickets[output.request_id], output) for output in outputs]
        for output in outputs:
            if output.finish_reason:
                del self._tickets[output.request_id]
        if news:
            self._loop.call_soon_threadsafe(self._deliver, news, time.perf_counter())
