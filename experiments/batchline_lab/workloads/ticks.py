"""Keeps a trace's coarse clock from becoming bursts when the trace is replayed at another rate."""

import numpy as np
from numpy.typing import NDArray

from batchline_lab.workloads.traces import Trace

ROUND_TICKS_S = (86400.0, 3600.0, 60.0, 1.0, 0.1, 0.01, 1e-3)
FINEST_TICK_S = 1e-6
JITTER = 0.01  # of a tick: Mooncake's last from 2,997 to 3,003 ms
MAX_JITTER_S = 0.0035  # between the rows of one tick
MAX_EVENLY_SPREAD = 32  # requests of one tick
ON_GRID = 0.9  # the share of gaps that must be whole ticks


def find_tick(trace: Trace) -> float | None:
    """Return the seconds in a tick of the trace's clock, or None if no tick holds two requests.

    A trace with a single time has no tick either, since nothing shows its length.
    """
    gaps = np.diff(_opening_times(trace))
    steps = gaps[gaps > 0]
    if len(steps) in (0, len(gaps)):
        return None
    # A clock that samples, as Mooncake's does, shows as a common gap that divides the others.
    for usual in np.quantile(steps, [0.9, 0.5, 0.1, 0.0], method="lower"):
        alike = steps[np.abs(steps / usual - 1) <= 2 * JITTER]
        tick = float(np.median(alike))
        ticks = steps / tick
        is_whole = np.abs(ticks - ticks.round()) <= JITTER
        # Rows of one tick may differ by its jitter. If many do, it is a burst on a fine clock.
        is_jitter = steps < min(JITTER * tick, MAX_JITTER_S)
        if is_jitter.sum() > min(len(gaps) - len(steps), 2 * (~is_jitter).sum() + 2):
            continue
        is_grid = is_whole[~is_jitter].mean() >= ON_GRID and len(alike) > 1
        if is_grid and ticks[~is_jitter].min() > 0.5:
            return tick
    for tick in ROUND_TICKS_S:
        if np.abs(steps - np.maximum(1, (steps / tick).round()) * tick).max() < FINEST_TICK_S:
            return tick
    return FINEST_TICK_S


def spread_ticks(trace: Trace, seed: int) -> Trace:
    """Spread the requests of each tick evenly over it, or at random if there are many.

    Many at even gaps would be steadier than any traffic. The first of each tick keeps its time,
    and all keep their order.
    """
    tick = find_tick(trace)
    if tick is None or tick == FINEST_TICK_S:
        return trace
    times = _opening_times(trace)
    is_first = np.diff(times, prepend=-np.inf) > JITTER * tick
    starts = times[is_first]
    lengths = np.minimum(tick, np.diff(starts, append=np.inf))
    own_tick = is_first.cumsum() - 1
    counts = np.bincount(own_tick)[own_tick]
    places = np.arange(len(times)) - np.flatnonzero(is_first)[own_tick]
    drawn = np.random.default_rng(seed).random(len(times))
    shares = np.where(is_first | (counts <= MAX_EVENLY_SPREAD), places / counts, drawn)
    spread = np.sort(starts[own_tick] + shares * lengths[own_tick])
    opening = np.cumsum([request.think_s is None for request in trace.requests]) - 1
    timed = zip(trace.requests, spread[opening].tolist(), strict=True)
    return trace._replace(requests=[request._replace(time=time) for request, time in timed])


def _opening_times(trace: Trace) -> NDArray[np.float64]:
    """A conversation's later turns carry the time of its first, so they are left out."""
    return np.array([request.time or 0.0 for request in trace.requests if request.think_s is None])
