from collections.abc import Set

from batchline.scheduling.plan import Span
from batchline.scheduling.request import Request


class Draft:
    """The scheduler's side of a plan, from planning to commit: whose spans still stand."""

    def __init__(self, now: float, budget: int, ending: Set[Request]) -> None:
        self.now = now
        self.budget = budget  # tokens that the step can still take
        self.ending = ending  # those whose last token the plan before this one samples
        self.spans: dict[int, Span] = {}  # by request id
        self.requests: dict[int, Request] = {}
        self.withdrawn: set[int] = set()  # request ids
        self.preemptions = 0
        self.prefix_hit_tokens = 0

    def add(self, request: Request, span: Span) -> None:
        self.spans[request.id] = span
        self.requests[request.id] = request
        self.budget -= len(span.tokens)

    def withdraw(self, request: Request) -> None:
        """If the plan has gone to an executor, the span still runs, and its result is ignored."""
        if self.requests.pop(request.id, None):
            self.budget += len(self.spans.pop(request.id).tokens)
            self.withdrawn.add(request.id)

    def own_tokens(self, request: Request) -> int:
        """How many of the request's tokens this plan computes. Filler does not count."""
        span = self.spans.get(request.id)
        return span.useful + span.recomputed if span else 0
