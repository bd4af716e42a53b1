"""Request-level batching, as static and dynamic batchers do it: a batch runs until its longest request ends.

With `pad_batches`, filler tokens bring each prompt up to the longest, and a finished row keeps decoding
filler. Filler follows a row's real tokens in its own blocks, so it is really computed but changes no result.
"""

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.policies import Policy
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Draft, Scheduler


class BatchScheduler(Scheduler):
    def __init__(
        self, config: SchedulerConfig, policy: Policy, num_blocks: int, max_model_len: int
    ) -> None:
        super().__init__(config, policy, num_blocks, max_model_len)
        self._held: dict[Request, None] = {}  # finished, and returned when the batch drains
        self._prompt_ends: dict[Request, int] = {}  # each row's length when the batch began

    def abort(self, request: Request) -> None:
        super().abort(request)
        self._held.pop(request, None)
        self._drain_if_done()

    def has_work(self) -> bool:
        return super().has_work() or bool(self._held)

    def collect(self, now: float) -> list[Request]:
        if self.running or not self._held:
            return []
        finished, self._held = list(self._held), {}
        for request in finished:
            request.token_times.extend([now] * (len(request.output) - len(request.token_times)))
        return finished

    def _fill(self, draft: Draft, more_arrivals: bool) -> None:
        if not self.running and draft.now >= self.admission_time(more_arrivals):
            self._start_batch(draft)
        # Rows decode in lockstep, once every prompt and its padding is done.
        prompts = [r for r in self.running if r.filler_due or r.num_computed < self._prompt_ends[r]]
        riders = [] if prompts else [request for request in self.running if request.finish_reason]
        for request in riders:
            request.filler_due = 1
        self._continue(
            draft, prompts or [*(r for r in self.running if not r.finish_reason), *riders]
        )
        draft.riding = sum(request in draft.spans for request in riders)

    def _goal(self, request: Request) -> int:
        """A row with filler to compute does not run ahead of its batch."""
        return (
            max(self._prompt_ends[request], request.num_computed)
            if request.filler_due
            else request.num_tokens
        )

    def _start_batch(self, draft: Draft) -> None:
        batch: list[Request] = []
        longest = most_left = 0
        sizes: list[int] = []
        while self.waiting and len(batch) < self.config.slots:
            request = self.waiting.first()
            tokens, left = request.num_tokens, self._tokens_left(request)
            if self.config.pad_batches:  # the batch is a rectangle
                tokens, left = max(longest, tokens), max(most_left, left)
                wanted = [self._reservation(tokens, left)] * (len(batch) + 1)
            else:
                wanted = [*sizes, self._reservation(tokens, left)]
            if sum(wanted) > self.pool.num_free:
                break
            self.waiting.remove(request)
            batch.append(request)
            longest, most_left, sizes = tokens, left, wanted
        self._prompt_ends = {request: request.num_tokens for request in batch}
        for request, count in zip(batch, sizes, strict=True):
            self._seat(draft, request, count)
            request.filler_due = longest - request.num_tokens if self.config.pad_batches else 0

    def _evict(self, draft: Draft) -> Request:
        """Padding gives way before real work does."""
        rider = next((request for request in reversed(self.running) if request.finish_reason), None)
        if rider is None:
            return super()._evict(draft)
        self._vacate(rider)
        return rider

    def _release(self, sampled: list[Request], now: float) -> list[Request]:
        for request in sampled:
            if self.config.stream_early:
                request.token_times.append(now)
            elif request.finish_reason:
                self._held[request] = None
            if request.finish_reason and not self.config.pad_batches:
                self._vacate(request)
        self._drain_if_done()
        return sampled if self.config.stream_early else self.collect(now)

    def _drain_if_done(self) -> None:
        if all(request.finish_reason for request in self.running):
            for request in list(self.running):
                self._vacate(request)
