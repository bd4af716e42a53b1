import heapq
from itertools import count

from batchline.scheduling.request import Request


class WaitingLine:
    """Preempted requests first, then by priority, then in the order of joining. No operation scans it."""

    def __init__(self) -> None:
        self._heap: list[tuple[bool, float, int, Request]] = []
        self._members: set[Request] = set()
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, request: Request) -> bool:
        return request in self._members

    def push(self, request: Request, priority: float) -> None:
        ticket = next(
            self._tickets
        )  # the youngest is preempted first, so later victims go in front
        heapq.heappush(
            self._heap,
            (
                not request.preemptions,
                priority,
                -ticket if request.preemptions else ticket,
                request,
            ),
        )
        self._members.add(request)

    def first(self) -> Request:
        return self._heap[0][-1]

    def remove(self, request: Request) -> None:
        self._members.remove(request)
        while (
            self._heap and self.first() not in self._members
        ):  # one from the middle leaves when it surfaces
            heapq.heappop(self._heap)
