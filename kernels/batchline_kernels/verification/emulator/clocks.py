"""Vector clocks: for each warp, the time up to which each agent's accesses are known to be done.

An agent is one stream of one warp. Loads and stores are one stream, and each asynchronous unit is
another, which only a wait catches up with. TMA loads finish in any order, so each mbarrier that
they signal is an agent of its own.
"""

from collections import defaultdict

import numpy as np

from batchline_kernels.verification.emulator.registers import WARP, Array

THREAD, CP_ASYNC, WGMMA, TMA_STORE, FIRST_TMA_LOAD = range(5)  # streams
MAX_MBARRIERS = 64
# What all of a warp's threads know; the part of that which has passed a fence to the async proxy,
# where wgmma and TMA read; and what only the thread that issued an access knows.
SYNCED, FENCED, OWN = range(3)
WARPGROUP = 4  # warps


def warps_of(threads: Array) -> list[int]:
    return sorted(set((threads // WARP).tolist()))


def agent(stream: Array | int, warp: Array | int, warps: int) -> Array:
    """Return the column of the clocks that belongs to a stream of a warp."""
    by_mbarrier = FIRST_TMA_LOAD * (warps - 1) + stream
    return np.where(stream < FIRST_TMA_LOAD, stream * warps + warp, by_mbarrier)


class Clocks:
    """The vector clocks of one program's warps, and their groups of asynchronous work."""

    def __init__(self, warps: int) -> None:
        self.now = 0  # counts accesses
        self.warps = warps
        # (warps, SYNCED to OWN, agents). It is replaced, never changed, as the log refers to it.
        self.known = np.zeros((warps, 3, FIRST_TMA_LOAD * warps + MAX_MBARRIERS), np.int32)
        self._commits: defaultdict[tuple[int, int], list[int]] = defaultdict(list)

    def blank(self) -> Array:
        """Return a clock that knows nothing: (SYNCED and FENCED, agents)."""
        return np.zeros_like(self.known[0, :OWN])

    def release(self, warps: list[int], into: Array) -> None:
        """Add all that these warps have done and waited for to a barrier's clock."""
        known = self.known[warps].max(axis=0)
        np.maximum(into, known[:OWN], out=into)
        np.maximum(into[SYNCED], known[OWN], out=into[SYNCED])
        into[SYNCED, warps] = self.now

    def acquire(self, warps: list[int], clock: Array) -> None:
        self.known = self.known.copy()
        self.known[warps, :OWN] = np.maximum(self.known[warps, :OWN], clock)

    def catch_up(self, warps: list[int], plane: int) -> None:
        """In each warp, bring SYNCED (a warp barrier) or FENCED (a proxy fence) up to now."""
        self.known = self.known.copy()
        self.known[warps, plane] = self.known[warps].max(axis=1)
        self.known[warps, plane, warps] = self.now

    def commit(self, warps: list[int], stream: int) -> None:
        for warp in warps:
            self._commits[stream, warp].append(self.now)

    def wait(self, warps: list[int], stream: int, pending: int) -> None:
        """Wait until at most `pending` of each warp's committed groups are unfinished."""
        self.known = self.known.copy()
        for warp in warps:
            if len(commits := self._commits[stream, warp]) > pending:
                # A wgmma is the whole warpgroup's, and is logged as its first warp's.
                plane, issuer = (
                    (SYNCED, warp - warp % WARPGROUP) if stream == WGMMA else (OWN, warp)
                )
                known = self.known[warp, plane]
                column = stream * self.warps + issuer
                known[column] = max(known[column], commits[-1 - pending])
