"""The iteration-level scheduler: each step, requests leave, continue or join under one budget.

`plan` decides a step, and `commit` records its results. A second plan may be made before the
first is committed; they are then committed in order.
"""

import math
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set

from batchline.scheduling.block_pool import BlockPool
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.draft import Draft
from batchline.scheduling.guess_room import give_room
from batchline.scheduling.hooks import Hooks
from batchline.scheduling.limits import LengthLimits
from batchline.scheduling.memory import KvMemory
from batchline.scheduling.plan import Load, Plan, Span, SpanResult
from batchline.scheduling.policies import Queue
from batchline.scheduling.request import Request
from batchline.scheduling.state import LazySequence, RequestView, State
from batchline.scheduling.waiting import WaitingLine


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        hooks: Hooks,
        memory: KvMemory,
        max_model_len: int,
    ) -> None:
        self.config = config
        self.hooks = hooks
        self.memory = memory
        self.limits = LengthLimits(
            context=max_model_len,
            capacity=memory.capacity(max_model_len),
            kv_admission=config.kv_admission,
        )
        self._guess_room = config.guess_room
        self.waiting = WaitingLine()
        self.running: dict[Request, None] = {}  # an ordered set, oldest first
        self._uncommitted: deque[Draft] = deque()

    @property
    def pool(self) -> BlockPool:
        return self.memory.pool

    def add(self, request: Request) -> None:
        request.error = self.limits.rejection(request.num_tokens)
        if request.error:
            request.finish_reason = "rejected"
        else:
            request.longest = self.limits.longest(request)
            self.waiting.push(request, self.hooks.priority(request))

    def abort(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self._vacate(request)
        request.finish_reason = request.finish_reason or "aborted"

    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def next_work_time(self, more_arrivals: bool) -> float:
        """When there is next something to do, unless a request arrives first. May be infinite."""
        return -math.inf if self.running else self._admission_time(more_arrivals)

    # Planning

    def plan(self, now: float, more_arrivals: bool = False) -> Plan:
        """A plan that has spans must be committed or cancelled."""
        draft = Draft(now, budget=self._ask_policy(now), ending=self._ending())
        self._uncommitted.append(draft)
        self._fill(draft, more_arrivals)
        if not draft.spans:
            self._uncommitted.pop()
        room = give_room(draft, self.memory, self._guess_room) if self._guess_room else None
        return Plan(tuple(draft.spans.values()), self._load(draft), room)

    def _ask_policy(self, now: float) -> int:
        """Puts the queue in order, and returns the step's budget."""
        if self.hooks.reorders:
            state = self._state(now)
            self.waiting.reorder(lambda each: self.hooks.current_priority(self._view(each), state))
        if self.hooks.sets_budget and self.has_work():
            return self.hooks.token_budget(self._state(now))
        return self.config.chunk_size or sys.maxsize

    def _ending(self) -> Set[Request]:
        in_flight = self._uncommitted[-1].requests.values() if self._uncommitted else ()
        near_end = [
            request for request in in_flight if request.num_scheduled + 1 >= request.longest
        ]
        return {request for request in near_end if not self._unscheduled(request)}

    def _fill(self, draft: Draft, more_arrivals: bool) -> None:
        if self.config.prefill_first:
            self._continue(draft, [request for request in self.running if not request.is_decoding])
            self._admit(draft, more_arrivals)
            if not draft.spans:
                self._continue_all(draft)
        else:
            # Only the youngest request can be in mid-prompt, so no decode waits behind a chunk.
            self._continue_all(draft)
            self._admit(draft, more_arrivals)

    def _continue_all(self, draft: Draft) -> None:
        """`_continue` for every running request, with its commonest case written out for speed."""
        running = self.running
        spans = draft.spans
        planned = draft.requests
        for request in list(running):
            if draft.budget and (decode := request.schedule_decode()):  # never of an evicted one
                spans[request.id] = decode
                planned[request.id] = request
                draft.budget -= 1
            elif request in running:
                self._schedule(draft, request)

    def _continue(self, draft: Draft, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self.running:  # unless an earlier one has just evicted it
                self._schedule(draft, request)

    def _schedule(self, draft: Draft, request: Request) -> None:
        if draft.budget and (decode := request.schedule_decode()):
            draft.add(request, decode)
            return
        count = min(self._unscheduled(request), draft.budget, self.memory.most_at_once(request))
        if count and self._grow(draft, request, request.num_scheduled + count):
            draft.add(request, request.schedule(count))

    def _unscheduled(self, request: Request) -> int:
        if request.num_scheduled < request.num_tokens:
            return request.num_tokens - request.num_scheduled
        # An uncommitted plan samples its next token. That can be scheduled, unless it is the last.
        return 1 if request.num_scheduled + 1 < request.longest else 0

    def _admit(self, draft: Draft, more_arrivals: bool) -> None:
        while draft.budget and not draft.preemptions and len(self.running) < self.config.slots:
            if draft.now < self._admission_time(more_arrivals):
                break
            request = self.waiting.first()
            reserved = self.limits.reservation(request.num_tokens, request.tokens_left)
            if not self._seat(draft, request, reserved):
                break
            self.waiting.remove(request)
            self._schedule(draft, request)

    def _admission_time(self, more_arrivals: bool) -> float:
        if not self.waiting:
            return math.inf
        queue = Queue(
            first=self.waiting.first(),
            waiting=len(self.waiting),
            running=len(self.running),
            more_arrivals=more_arrivals,
        )
        return self.hooks.admission_time(queue)

    def _load(self, draft: Draft) -> Load:
        usage = self.memory.usage(self.running)
        gone_by_then = sum(request.id not in draft.spans for request in draft.ending)
        return Load(
            running=len(self.running) - gone_by_then,
            waiting=len(self.waiting),
            blocks_in_use=usage.blocks,
            live_tokens=usage.live_tokens,
            preemptions=draft.preemptions,
            prefix_hit_tokens=draft.prefix_hit_tokens,
        )

    # What a policy sees

    def _state(self, now: float) -> State:
        return State(
            now=now,
            free_blocks=self.memory.free_blocks,
            running=tuple(map(self._view, self.running)),
            waiting=LazySequence(lambda: map(self._view, self.waiting), len(self.waiting)),
        )

    def _view(self, request: Request) -> RequestView:
        return RequestView(request, self._cached_tokens)

    def _cached_tokens(self, request: Request) -> int:
        if request in self.running or not self.config.prefix_caching:
            return request.cached_tokens
        return self.memory.cached_tokens(request)

    # Memory

    def _seat(self, draft: Draft, request: Request, tokens: int) -> bool:
        """Give the request its first blocks. False if too few are free."""
        if not self.memory.seat(request, tokens):
            return False
        request.num_scheduled = request.num_computed
        request.cached_tokens = request.num_computed
        if request.first_scheduled is None:  # finding its own blocks again is no hit
            request.first_scheduled = draft.now
            draft.prefix_hit_tokens += request.num_computed
        self.running[request] = None
        return True

    def _grow(self, draft: Draft, request: Request, tokens: int) -> bool:
        """Make room for `tokens`, evicting others. False if the request must go, or wait."""
        while tokens > request.num_slots:
            if self.memory.add_block(request):
                continue
            victim = self._victim()
            can_wait = draft.ending or self.memory.frees_at_commit(request)
            if can_wait and not victim.finish_reason:
                return False  # the next commit frees blocks, and a step's wait beats recomputing
            self._evict(draft, victim)
            if victim is request:
                return False
        return True

    def _victim(self) -> Request:
        if not self.hooks.picks_victim:
            return next(reversed(self.running))
        running = list(self.running)
        return running[self.hooks.victim(tuple(map(self._view, running)))]

    def _evict(self, draft: Draft, victim: Request) -> None:
        """It keeps its tokens, and computes them again when it returns."""
        priority = self.hooks.priority(victim)  # first, so that a failure loses no request
        submitted = victim.num_scheduled - draft.own_tokens(victim)
        victim.most_computed = max(victim.most_computed, submitted)
        self._vacate(victim)
        victim.num_computed = 0
        victim.roll_back()
        victim.preemptions += 1
        draft.preemptions += 1
        self.waiting.push(victim, priority)

    def _vacate(self, request: Request) -> None:
        self._withdraw(request)
        del self.running[request]
        self.memory.vacate(request)

    def _withdraw(self, request: Request) -> None:
        """Take back its spans from every plan that is not yet committed."""
        for draft in self._uncommitted:
            draft.withdraw(request)
        request.roll_back()

    # Committing

    def commit(self, plan: Plan, results: Sequence[SpanResult], now: float) -> list[Request]:
        """Record the oldest plan's results, one for each span. Returns the requests with news."""
        standing = self._uncommitted[0].requests
        advanced = []
        for span, result in zip(plan.spans, results, strict=True):
            if request := standing.get(span.request_id):
                self._record(request, span, result)
                if result.tokens:
                    advanced.append(request)
                if plan.room:
                    reserved = self.limits.reservation(request.num_tokens, request.tokens_left)
                    self.memory.trim(request, reserved)
        self._uncommitted.popleft()
        return self._release(advanced, now)

    def planned_requests(self) -> Mapping[int, Request]:
        """Those of the newest plan, by id."""
        return self._uncommitted[-1].requests

    def withdrawn(self) -> Set[int]:
        """Ids of the requests whose results in the oldest plan will be ignored."""
        return frozenset(self._uncommitted[0].withdrawn)

    def cancel_plans(self) -> None:
        """After a step has failed: whatever is not committed will be planned again."""
        self._uncommitted.clear()
        for request in self.running:
            request.roll_back()

    def reset(self) -> None:
        """Forgets every request and block, whatever state an interruption left them in."""
        self.memory.reset()
        self.waiting = WaitingLine()
        self.running = {}
        self._uncommitted.clear()

    def resume(self, request: Request) -> None:
        """Queues it again after a reset. The policy, which may be what failed, is not asked."""
        request.longest = self.limits.longest(request)
        self.waiting.push(request, request.priority)

    def collect(self, now: float) -> list[Request]:
        """Results that an abort set free between steps. Only whole batches hold any back."""
        return []

    def _record(self, request: Request, span: Span, result: SpanResult) -> None:
        for token in result.tokens:
            request.output.append(token)
            request.num_tokens += 1
            if request.stops_at is not None and request.stops_at(token):
                request.finish_reason = "stop"
            elif request.num_tokens >= request.longest:
                self.limits.finish_at_limit(request)
            if request.finish_reason:
                break
        if result.logprobs:
            request.logprobs += result.logprobs[: len(request.output) - len(request.logprobs)]
        if result.target_logprobs:  # after a preemption, the first ones may be known already
            known = len(request.prompt_logprobs) - span.start
            request.prompt_logprobs += result.target_logprobs[known:]

        # The newest token is a later step's input, so whatever the span computed from there on
        # was a wrong guess.
        computed_before = request.num_computed
        end = span.start + len(span.tokens)
        request.num_computed = end if end < request.num_tokens else request.num_tokens - 1
        if span.guesses:  # a stop may have cut the run short
            assert span.sample_at is not None
            in_place = span.start + span.sample_at + len(result.tokens) - result.misplaced
            request.num_computed = min(request.num_computed, in_place)
        request.misplaced = result.misplaced
        if self.memory.follows_commits:
            self.memory.commit(request, computed_before)

        foreseen = 0 if span.sample_at is None else 1  # what a later plan has counted on
        if request.finish_reason or len(result.tokens) != foreseen:
            self._withdraw(request)

    def _release(self, advanced: list[Request], now: float) -> list[Request]:
        for request in advanced:
            request.release_tokens(now)
            if request.finish_reason:
                self._vacate(request)
        return advanced
