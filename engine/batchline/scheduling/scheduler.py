"""The iteration-level scheduler: every step, requests leave, continue or join under one token budget."""

import math
import sys
from collections.abc import Iterable, Sequence

from batchline.checks import SettingError
from batchline.scheduling.block_pool import BlockPool
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.plan import Plan, Span
from batchline.scheduling.policies import Policy, Queue
from batchline.scheduling.request import Request
from batchline.scheduling.waiting import WaitingLine


class Draft:
    """The step being planned."""

    def __init__(self, now: float, budget: int) -> None:
        self.now, self.budget = now, budget
        self.spans: dict[Request, Span] = {}
        self.preemptions = self.prefix_hit_tokens = self.riding = 0


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, policy: Policy, num_blocks: int, max_model_len: int
    ) -> None:
        self.config, self.policy, self.max_model_len = config, policy, max_model_len
        self.pool = BlockPool(num_blocks, config.block_size)
        self.capacity = num_blocks * config.block_size
        self.waiting = WaitingLine()
        self.running: dict[Request, None] = {}  # an ordered set, oldest first
        if config.kv_admission == "reserve_max" and max_model_len > self.capacity:
            raise SettingError(
                f"kv_admission=reserve_max needs {max_model_len} tokens for one request, but the pool holds "
                f"{self.capacity}: raise num_blocks or lower max_model_len"
            )

    def rejection(self, length: int) -> str | None:
        """Why a prompt of this length could never run."""
        if length >= self.max_model_len:
            return (
                f"the prompt's {length} tokens leave no room in the context of {self.max_model_len}"
            )
        if length > self.capacity:
            return f"the prompt's {length} tokens exceed the KV pool's {self.capacity}"
        return None if length else "the prompt is empty"

    def add(self, request: Request) -> None:
        request.error = self.rejection(request.num_tokens)
        if request.error:
            request.finish_reason = "rejected"
        else:
            self.waiting.push(request, self.policy.priority(request))

    def abort(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self._vacate(request)
        request.finish_reason = request.finish_reason or "aborted"

    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def admission_time(self, more_arrivals: bool) -> float:
        if not self.waiting:
            return math.inf
        return self.policy.admission_time(
            Queue(self.waiting.first(), len(self.waiting), len(self.running), more_arrivals)
        )

    def plan(self, now: float, more_arrivals: bool = False) -> Plan:
        draft = Draft(now, self.config.chunk_size or sys.maxsize)
        self._fill(draft, more_arrivals)
        spans, in_use = tuple(draft.spans.values()), self.pool.num_blocks - self.pool.num_free
        # Shared blocks are full, so counting the empty slots counts no block twice.
        empty = sum(len(r.blocks) * self.config.block_size - r.num_computed for r in self.running)
        live = (
            in_use * self.config.block_size
            - empty
            + sum(span.length - span.filler for span in spans)
        )
        counts = (
            len(self.running),
            len(self.waiting),
            in_use,
            live,
            draft.preemptions,
            draft.prefix_hit_tokens,
        )
        return Plan(spans, *counts, draft.riding)

    def commit(self, plan: Plan, tokens: Sequence[int], now: float) -> list[Request]:
        """Record what the step computed and sampled. Returns the requests that have news."""
        for request, start, length, _, _, filler, _ in plan.spans:
            if length > filler:
                request.num_computed, request.filler_done = start + length - filler, 0
                if self.config.prefix_caching:
                    self.pool.publish(request, start)
            if filler:
                request.filler_due -= filler
                request.filler_done += filler
        sampled = [span.request for span in plan.spans if span.samples]
        for request, token in zip(sampled, tokens, strict=True):
            self._append(request, token)
        return self._release(sampled, now)

    def collect(self, now: float) -> list[Request]:
        """Results that an abort set free between steps. Only whole batches hold any back."""
        return []

    def _fill(self, draft: Draft, more_arrivals: bool) -> None:
        if self.config.prefill_first:
            self._continue(draft, [request for request in self.running if not request.is_decoding])
            self._admit(draft, more_arrivals)
            if not draft.spans:
                self._continue(draft, list(self.running))
        else:
            # Only the youngest request can be in mid-prompt, so no decode waits behind a chunk.
            self._continue(draft, list(self.running))
            self._admit(draft, more_arrivals)

    def _continue(self, draft: Draft, requests: Iterable[Request]) -> None:
        for request in requests:
            if request not in self.running or draft.budget == 0:
                continue
            start = request.num_computed
            real = min(self._goal(request) - start, draft.budget)
            filler = min(request.filler_due, draft.budget - real)
            start += 0 if real else request.filler_done
            if self._grow(draft, request, start + real + filler):
                samples = real > 0 and start + real == request.num_tokens
                recomputed = (
                    min(real, request.most_computed - start) if request.most_computed > start else 0
                )
                draft.spans[request] = Span(
                    request, start, real + filler, request.blocks, samples, filler, recomputed
                )
                draft.budget -= real + filler

    def _goal(self, request: Request) -> int:
        return request.num_tokens

    def _grow(self, draft: Draft, request: Request, tokens: int) -> bool:
        """Make room for `tokens`, evicting others. False if the request itself had to go."""
        while tokens > len(request.blocks) * self.config.block_size:
            if block := self.pool.allocate(1):
                request.blocks += block
            elif self._evict(draft) is request:
                return False
        return True

    def _evict(self, draft: Draft) -> Request:
        """Preempt the youngest request. It keeps its tokens, and computes them again when it returns."""
        victim = next(reversed(self.running))
        self._vacate(victim)
        victim.most_computed = max(victim.most_computed, victim.num_computed)
        victim.num_computed = victim.filler_due = victim.filler_done = 0
        victim.preemptions += 1
        draft.preemptions += 1
        self.waiting.push(victim, self.policy.priority(victim))
        return victim

    def _admit(self, draft: Draft, more_arrivals: bool) -> None:
        while draft.budget and not draft.preemptions and len(self.running) < self.config.slots:
            if draft.now < self.admission_time(more_arrivals):
                break
            request = self.waiting.first()
            if not self._seat(
                draft, request, self._reservation(request.num_tokens, self._tokens_left(request))
            ):
                break
            self.waiting.remove(request)
            self._continue(draft, [request])

    def _reservation(self, tokens: int, tokens_left: int) -> int:
        """Blocks taken at admission. Even paging takes the whole prompt's, or admission and preemption cycle."""
        wanted = {
            "paged": tokens,
            "reserve": tokens + tokens_left,
            "reserve_max": self.max_model_len,
        }
        return self.pool.blocks_for(
            min(wanted[self.config.kv_admission], self.max_model_len, self.capacity)
        )

    @staticmethod
    def _tokens_left(request: Request) -> int:
        return request.params.max_tokens - len(request.output)

    def _seat(self, draft: Draft, request: Request, count: int) -> bool:
        cached = self.pool.cached_prefix(request) if self.config.prefix_caching else []
        blocks = self.pool.allocate(count, cached)
        if blocks is None:
            return False
        request.blocks, request.num_computed = blocks, len(cached) * self.config.block_size
        if request.first_scheduled is None:
            request.first_scheduled = draft.now
            draft.prefix_hit_tokens += (
                request.num_computed
            )  # finding its own blocks again is no hit
        self.running[request] = None
        return True

    def _append(self, request: Request, token: int) -> None:
        request.output.append(token)
        request.num_tokens += 1
        if request.stops_at is not None and request.stops_at(token):
            request.finish_reason = "stop"
        elif (
            len(request.output) == request.params.max_tokens
            or request.num_tokens == self.max_model_len
        ):
            request.finish_reason = "length"
        elif request.num_tokens > self.capacity:
            request.finish_reason = "kv_exhausted"
            request.error = f"the request outgrew the whole KV pool of {self.capacity} tokens"

    def _release(self, sampled: list[Request], now: float) -> list[Request]:
        for request in sampled:
            request.token_times.append(now)
            if request.finish_reason:
                self._vacate(request)
        return sampled

    def _vacate(self, request: Request) -> None:
        del self.running[request]
        self.pool.release(request.blocks)
        request.blocks = ()
        request.block_hashes.clear()
