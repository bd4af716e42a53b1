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

from batchline.llm import LLM, RequestOutput
from batchline.runtime.drafts import warm_up
from batchline.serving.errors import ApiError
from batchline.serving.jobs import Job
from batchline.serving.metrics import Metrics

# The longest wait beside a queue that is not being admitted: a drain may begin meanwhile.
POLL_S = 0.005


@dataclass(eq=False)
class Ticket:
    """Outputs are cumulative, so only the latest is kept: a slow reader holds up nobody."""

    job: Job
    changed: asyncio.Event  # shared by the tickets of one HTTP request
    last_event: float = field(default_factory=time.perf_counter)
    request_id: int | None = None
    latest: RequestOutput | None = None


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
        self.most_open = self.llm.config.slots + max_queue
        self._ended_by: ApiError | None = None
        self._open: set[Ticket] = set()  # the event loop's
        self._tickets: dict[int, Ticket] = {}  # the engine thread's
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def warm_up(self) -> None:
        self._thread.submit(warm_up, self.llm.executor, self.llm.engine.drafter).result()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.submit(self._work)

    def stop(self) -> None:
        """Returns when the step in progress has ended."""
        self._commands.put(None)
        self._thread.shutdown()

    def end_requests(self, error: ApiError) -> None:
        """Every unfinished request ends with this error, and no other is taken."""
        self._ended_by = error
        for ticket in self._open:
            ticket.changed.set()

    def check_room(self, prompts: int = 1) -> None:
        if self._ended_by:
            raise ApiError(503, str(self._ended_by), code=self._ended_by.code)
        if len(self._open) + prompts > self.most_open:
            message = f"the queue is full: {len(self._open)} of {self.most_open} requests are open"
            raise ApiError(429, message, code="queue_full")

    def submit(self, jobs: Sequence[Job]) -> list[Ticket]:
        """All of them, or none."""
        self.check_room(len(jobs))
        changed = asyncio.Event()
        tickets = [Ticket(job, changed) for job in jobs]
        self._open.update(tickets)
        for ticket in tickets:
            self._commands.put(partial(self._add, ticket))
        return tickets

    async def outputs(self, tickets: Sequence[Ticket]) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each with its ticket's index, until all have finished. Leaving early aborts the rest."""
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
        self.end_requests(self.failure)
        self._open.clear()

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
        job = ticket.job
        ticket.request_id = self.llm.add_request(job.prompt, job.params, chat=job.chat)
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
