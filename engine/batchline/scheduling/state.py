"""What a policy's hooks see. These are read-only views, and nothing is worked out until asked."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar, overload

from batchline.sampling_params import SamplingParams
from batchline.scheduling.plan import Span
from batchline.scheduling.request import Request

Item = TypeVar("Item")


class LazySequence(Sequence[Item]):
    """Its length is free, and an item costs as much as those before it."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: Callable[[], Iterator[Item]], length: int) -> None:
        self._items = items
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return self._items()

    def __reversed__(self) -> Iterator[Item]:
        return reversed(list(self))

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return list(self)[index]
        return next(islice(self, range(self._length)[index], None))


class RequestView:
    """Two views of one request are equal."""

    __slots__ = ("_cached_tokens", "_request")

    def __init__(self, request: Request, cached_tokens: Callable[[Request], int]) -> None:
        self._request = request
        self._cached_tokens = cached_tokens

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RequestView) and other._request is self._request

    def __hash__(self) -> int:
        return hash(self._request)

    def __repr__(self) -> str:
        return f"<request {self.id}>"

    @property
    def id(self) -> int:
        return self._request.id

    @property
    def arrival(self) -> float:
        return self._request.arrival

    @property
    def params(self) -> SamplingParams:
        return self._request.params

    @property
    def prompt(self) -> Sequence[int]:
        return LazySequence(self._request.prompt.__iter__, len(self._request.prompt))

    @property
    def output(self) -> Sequence[int]:
        return tuple(self._request.output)

    @property
    def num_tokens(self) -> int:
        return self._request.num_tokens

    @property
    def num_computed(self) -> int:
        """Under overlap this includes the step in flight."""
        return self._request.num_scheduled if self._request.blocks else 0

    @property
    def is_decoding(self) -> bool:
        return bool(self._request.blocks) and self._request.is_decoding

    @property
    def cached_tokens(self) -> int:
        """What the prefix cache gave it, or would give it now if it is waiting."""
        return self._cached_tokens(self._request)

    @property
    def preemptions(self) -> int:
        return self._request.preemptions


class State(NamedTuple):
    now: float
    free_blocks: int
    running: Sequence[RequestView]  # oldest first
    waiting: Sequence[RequestView]  # in the order of admission


class FinishedStep(NamedTuple):
    start: float
    duration_s: float  # of planning and running it. Under overlap, no moment counts twice
    spans: Sequence[Span]

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)
