import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from batchline.scheduling.request import Request


class Place(NamedTuple):
    """Compared field by field. Tickets differ, so requests are never compared."""

    is_new: bool
    priority: float
    ticket: int
    request: Request


class WaitingLine:
    """Preempted requests first, then by priority, then in order of joining."""

    def __init__(self) -> None:
        self._heap: list[Place] = []
        self._members: set[Request] = set()
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, request: Request) -> bool:
        return request in self._members

    def __iter__(self) -> Iterator[Request]:
        """In order. It walks down the heap, so the first few cost little however many wait."""
        frontier = [(self._heap[0], 0)] if self._heap else []
        while frontier:
            place, index = heapq.heappop(frontier)
            for child in range(2 * index + 1, min(2 * index + 3, len(self._heap))):
                heapq.heappush(frontier, (self._heap[child], child))
            if place.request in self._members:
                yield place.request

    def reorder(self, priority: Callable[[Request], float]) -> None:
        places = [place for place in self._heap if place.request in self._members]
        self._heap = sorted(place._replace(priority=priority(place.request)) for place in places)

    def push(self, request: Request, priority: float) -> None:
        request.priority = priority
        is_new = request.preemptions == 0
        ticket = next(self._tickets)
        if not is_new:  # the youngest is preempted first, so later victims go in front
            ticket = -ticket
        heapq.heappush(self._heap, Place(is_new, priority, ticket, request))
        self._members.add(request)

    def first(self) -> Request:
        return self._heap[0].request

    def remove(self, request: Request) -> None:
        """One from the middle stays in the heap until it surfaces."""
        self._members.remove(request)
        while self._heap and self.first() not in self._members:
            heapq.heappop(self._heap)
