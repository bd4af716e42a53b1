"""A router chooses each request's replica. The same class routes simulated and real replicas.

It knows what a front end knows: the request as it was sent, and what it has sent to each replica
and not yet seen answered. It sees neither an output's length nor a replica's cache.
"""

import math
import random
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from batchline.checks import SettingError
from batchline.scheduling.hooks import subclass_of

# For `prefix`: a replica is overloaded past this multiple of the mean load, plus these requests.
OVERLOAD_FACTOR = 1.25
OVERLOAD_SLACK = 2
# A shorter match, as a share of the prompt, would send all traffic after one common header.
MIN_MATCH = 0.1
MATCH_RESOLUTION = 16  # a match is known to one part in this many, or to a block


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    router: str | type = "round_robin"
    router_args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    block_size: int = 16
    seed: int = 0


class RoutedRequest(NamedTuple):
    prompt: Sequence[int]
    arrival: float = 0.0
    tenant: str | None = None
    priority: float = 0.0  # lower is more urgent
    deadline: float = math.inf  # for its last token, on the clock of `arrival`


@dataclass(eq=False, slots=True, weakref_slot=True)
class Replica:
    """A replica as a front end knows it. One that restarts is a new object, with a cold cache."""

    id: int
    kv_tokens: int  # that its pool holds
    open_requests: int = 0
    open_tokens: int = 0  # in the prompts of those requests
    last_chosen: int = -1  # how many requests had been routed before its latest


class Router:
    """The default router takes the replicas in turn. Subclass it."""

    def __init__(self, config: RouterConfig) -> None:
        self.config = config

    def route(self, request: RoutedRequest, replicas: Sequence[Replica]) -> Replica:
        """Return one of `replicas`, which are those that are up."""
        return min(replicas, key=attrgetter("last_chosen"))


def least_loaded(replicas: Sequence[Replica]) -> Replica:
    """Return the replica with the fewest open requests. Equal ones take turns."""
    return min(replicas, key=attrgetter("open_requests", "last_chosen"))


class LeastLoaded(Router):
    def route(self, request: RoutedRequest, replicas: Sequence[Replica]) -> Replica:
        return least_loaded(replicas)


class PowerOfTwo(Router):
    def __init__(self, config: RouterConfig) -> None:
        super().__init__(config)
        self._random = random.Random(config.seed)

    def route(self, request: RoutedRequest, replicas: Sequence[Replica]) -> Replica:
        return least_loaded(self._random.sample(replicas, min(2, len(replicas))))


class Segment(NamedTuple):
    digest: bytes  # of the prompt up to the segment's end
    tokens: int


class SentPrefixes:
    """Remembers the prompts sent to a replica, and forgets them as its pool would."""

    def __init__(self, kv_tokens: int) -> None:
        self._free_tokens = kv_tokens
        self._segments: OrderedDict[Segment, None] = OrderedDict()  # the oldest first

    def match(self, segments: Sequence[Segment]) -> int:
        return sum(each.tokens for each in takewhile(self._segments.__contains__, segments))

    def add(self, segments: Sequence[Segment]) -> None:
        for segment in reversed(segments):  # so that a tail is forgotten before its prefix
            if segment in self._segments:
                self._segments.move_to_end(segment)
            else:
                self._segments[segment] = None
                self._free_tokens -= segment.tokens
        while self._free_tokens < 0:
            forgotten, _ = self._segments.popitem(last=False)
            self._free_tokens += forgotten.tokens


class Prefix(Router):
    """Follows the longest prefix that was sent before, unless that replica is overloaded."""

    def __init__(self, config: RouterConfig) -> None:
        super().__init__(config)
        self._sent: WeakKeyDictionary[Replica, SentPrefixes] = WeakKeyDictionary()

    def route(self, request: RoutedRequest, replicas: Sequence[Replica]) -> Replica:
        segments = self._cut(array("q", request.prompt[:]))
        mean_load = sum(replica.open_requests for replica in replicas) / len(replicas)
        max_load = OVERLOAD_FACTOR * mean_load + OVERLOAD_SLACK
        matches = {
            replica: self._sent_to(replica).match(segments)
            for replica in replicas
            if replica.open_requests <= max_load
        }
        longest = max(matches.values())
        if longest >= MIN_MATCH * len(request.prompt):
            replicas = [replica for replica, match in matches.items() if match == longest]
        chosen = least_loaded(replicas)
        self._sent_to(chosen).add(segments)
        return chosen

    def _sent_to(self, replica: Replica) -> SentPrefixes:
        if (sent := self._sent.get(replica)) is None:
            sent = self._sent[replica] = SentPrefixes(replica.kv_tokens)
        return sent

    def _cut(self, prompt: "array[int]") -> list[Segment]:
        """Cut a prompt at whole blocks, into segments that grow so that a long one has few."""
        block_size = self.config.block_size
        segments: list[Segment] = []
        hashed = blake2b(digest_size=16)
        start = 0
        while True:
            end = start + block_size * max(1, start // (MATCH_RESOLUTION * block_size))
            if end > len(prompt):
                return segments
            hashed.update(prompt[start:end])
            segments.append(Segment(hashed.digest(), tokens=end - start))
            start = end


BUILT_IN = {
    "round_robin": Router,
    "least_loaded": LeastLoaded,
    "power_of_two": PowerOfTwo,
    "prefix": Prefix,
}


def router_of(config: RouterConfig) -> type[Router]:
    return subclass_of(Router, BUILT_IN, setting="router", value=config.router)


class Dispatcher:
    """Asks a router, checks its answer, and keeps the replicas' counts."""

    def __init__(self, config: RouterConfig) -> None:
        kind = router_of(config)
        self._name = kind.__name__
        self._routed = 0
        try:
            self._router = kind(config)
        except Exception as error:
            raise SettingError(f"the router's {self._name}.__init__: raised {error!r}") from error

    def open(self, request: RoutedRequest, replicas: tuple[Replica, ...]) -> Replica:
        """Choose a replica, which counts the request as open until `close`."""
        try:
            chosen = self._router.route(request, replicas)
        except Exception as error:
            raise SettingError(f"the router's {self._name}.route: raised {error!r}") from error
        if not isinstance(chosen, Replica) or chosen not in replicas:
            raise SettingError(
                f"the router's {self._name}.route: must return one of `replicas`, "
                f"but returned {chosen!r:.100}"
            )
        chosen.open_requests += 1
        chosen.open_tokens += len(request.prompt)
        chosen.last_chosen = self._routed
        self._routed += 1
        return chosen

    def close(self, replica: Replica, prompt_length: int) -> None:
        replica.open_requests -= 1
        replica.open_tokens -= prompt_length
