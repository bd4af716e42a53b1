"""What every kernel in a race has in common, ours or a peer's."""

import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple, TypeVar

from torch import Tensor

from batchline_kernels.verification.cases import Case
from helpers.microbench import Call, Stopwatch

Raw = TypeVar("Raw")


class Unavailable(Exception):
    """This peer is not installed, or cannot run this case."""


class Contestant(NamedTuple):
    """Only `run` is timed. Plans, masks and layouts are made before it."""

    run: Call
    output: Callable[[], Tensor]  # runs, and gives the result as (tokens, heads, dim)
    setting: str = "default"


# One way to set a peer up. It is built on demand, since each holds its own copy of the cache.
Candidate = Callable[[], Contestant]


def repacking(
    run: Callable[[], Raw],
    pack: Callable[[Raw], Tensor],
    setting: str = "default",
) -> Contestant:
    return Contestant(run, output=lambda: pack(run()), setting=setting)


def import_peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(str(error)) from None


def refuse_options(case: Case, supported: Iterable[str] = ()) -> None:
    given = {name for name, value in case.options.items() if value is not None}
    if others := sorted(given - {"host_kv_lens", *supported}):
        raise Unavailable(f"it is not run with {', '.join(others)}")


def fastest(candidates: Iterable[Candidate], stopwatch: Stopwatch) -> Contestant:
    """A peer's best setting depends on the shape and the card, so each is tried."""
    best: Contestant | None = None
    best_seconds = float("inf")
    refusals = []
    for candidate in candidates:
        try:
            contestant = candidate()
            seconds = stopwatch.median(contestant.run, rounds=3)
        except (RuntimeError, ValueError) as error:
            refusals.append(str(error))
            print(f"a peer's setting was left out: {error}")
            continue
        if seconds < best_seconds:
            best = contestant
            best_seconds = seconds
    if best is None:
        raise Unavailable(f"no setting ran: {'; '.join(dict.fromkeys(refusals))}")
    return best
