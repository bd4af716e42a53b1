"""The KV cache manager for models in which some layers see only a window of the keys.

spec/memory.py deals the layers into groups. A block of the pool holds one group's share of
`block_size` tokens, so the pool has `groups` times `num_blocks` of them. `Request.blocks` has the
groups' tables interleaved. An entry behind its group's window is stale, and no kernel uses it.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.kv_cache import KvCacheManager, Usage
from batchline.scheduling.request import Request

NEVER_HELD = 0  # any valid block serves for an entry that is stale from the start
DECODES_IN_FLIGHT = 2  # under overlap


@dataclass(slots=True)
class Reservation:
    """A windowed table cannot be filled ahead, so the blocks that it will need wait here."""

    tokens: int
    spare: list[int] = field(default_factory=list)


class WindowedKvCacheManager(KvCacheManager):
    def __init__(
        self, config: SchedulerConfig, num_blocks: int, windows: Sequence[int | None]
    ) -> None:
        self.windows = windows
        super().__init__(config, num_blocks, groups=len(windows))
        self.follows_commits = True
        # A request's first kept block moves on only when its length reaches these, in a block.
        self._moments = {0} | {(window - 1) % self.block_size for window in windows if window}

    def reset(self) -> None:
        super().reset()
        self._reservations: dict[Request, Reservation] = {}

    def capacity(self, context: int) -> int:
        """Return the longest length that fits in the smallest steps; see `max_step_tokens`."""
        lengths = range(1, max(context, super().capacity(context)) + 1)
        peak = partial(self._peak, 0, to_compute=1)
        return bisect_right(lengths, self.pool.num_blocks, key=peak)

    def can_allocate(self, lengths: Sequence[int]) -> bool:
        peaks = [self._peak(0, tokens, to_compute=tokens) for tokens in lengths]
        return sum(peaks) <= self.pool.num_free

    def allocate(self, request: Request, tokens: int) -> bool:
        table = self._cached_prefix(request)
        computed = len(table) // self.groups * self.block_size
        cached = self._kept(table, computed)
        peak = self._peak(computed, tokens, to_compute=request.num_tokens - computed)
        blocks = self.pool.allocate(min(peak, self.pool.num_blocks), cached)
        if blocks is None:
            return False
        self._reservations[request] = Reservation(tokens, spare=list(blocks[len(cached) :]))
        self._set_blocks(request, tuple(table))
        request.num_computed = computed
        return True

    def max_step_tokens(self, request: Request) -> int:
        further_blocks = (self.pool.num_blocks - self._in_table(request)) // self.groups
        return request.num_slots + further_blocks * self.block_size - request.num_scheduled

    def add_block(self, request: Request) -> bool:
        spare = self._reservations[request].spare
        fresh = self.pool.allocate(max(0, self.groups - len(spare)))
        if fresh is None:
            return False
        spare += fresh
        self._set_blocks(request, request.blocks + tuple(spare[-self.groups :]))
        del spare[-self.groups :]
        return True

    def trim(self, request: Request, reserved_tokens: int) -> None:
        kept = self.groups * self.pool.blocks_for(request.num_tokens)
        if kept < len(request.blocks):
            self.pool.release(request.blocks[kept:])
            self._set_blocks(request, request.blocks[:kept])
            self._refill_spare(request)

    def commit(self, request: Request, computed_before: int) -> None:
        computed = request.num_computed
        if computed == computed_before + 1 and computed % self.block_size not in self._moments:
            return
        if self.config.prefix_caching:
            self._publish(request, computed_before // self.block_size, computed // self.block_size)
        moves = zip(self._first_kept(computed_before), self._first_kept(computed), strict=True)
        for group, (before, now) in enumerate(moves):
            behind = request.blocks[before * self.groups + group : now * self.groups : self.groups]
            self.pool.release(behind[::-1])  # the earliest is the first to be evicted
        self._refill_spare(request)

    def frees_at_commit(self, request: Request) -> bool:
        return self._first_kept(request.num_scheduled) != self._first_kept(request.num_computed)

    def held(self, request: Request) -> Sequence[int]:
        return self._kept(request.blocks, request.num_computed) + self._reservations[request].spare

    def free(self, request: Request) -> None:
        super().free(request)
        del self._reservations[request]

    def usage(self, running: Collection[Request]) -> Usage:
        """Return the usage in blocks of all the layers, which is the unit of `num_blocks`."""
        spare = sum([len(reservation.spare) for reservation in self._reservations.values()])
        empty = sum([request.num_slots - request.num_scheduled for request in running])
        filled = (self.pool.num_in_use - spare) * self.block_size
        return Usage(-(-self.pool.num_in_use // self.groups), filled // self.groups - empty)

    def _first_kept(self, computed: int) -> list[int]:
        """Return, for each group, the first block with a key that the next token sees."""
        return [
            max(0, computed - window + 1) // self.block_size if window else 0
            for window in self.windows
        ]

    def _in_table(self, request: Request) -> int:
        return len(request.blocks) - sum(self._first_kept(request.num_computed))

    def _kept(self, table: Sequence[int], computed: int) -> list[int]:
        firsts = self._first_kept(computed)
        return [
            block
            for entry, block in enumerate(table)
            if entry // self.groups >= firsts[entry % self.groups]
        ]

    def _peak(self, computed: int, tokens: int, to_compute: int) -> int:
        """Return the most blocks that a request holds on its way from `computed` to `tokens`."""
        step = min(max(to_compute, DECODES_IN_FLIGHT), self.config.chunk_size or tokens)
        peak = 0
        for window, first in zip(self.windows, self._first_kept(computed), strict=True):
            rest = max(0, self.pool.blocks_for(tokens) - first)
            # A step's keys may begin in a block's last slot.
            peak += min(rest, 1 + self.pool.blocks_for(window + step - 2)) if window else rest
        return peak

    def _refill_spare(self, request: Request) -> None:
        """Top up the reservation as far as blocks are free: one left behind may be shared."""
        reservation = self._reservations[request]
        computed = request.num_computed
        wanted = 0
        if reservation.tokens > request.num_slots:
            peak = self._peak(computed, reservation.tokens, request.num_tokens - computed)
            wanted = max(0, peak - self._in_table(request))
        self.pool.release(reservation.spare[wanted:])
        del reservation.spare[wanted:]
        missing = min(wanted - len(reservation.spare), self.pool.num_free)
        reservation.spare += self.pool.allocate(missing) or ()

    def _publish(self, request: Request, first: int, past: int) -> None:
        hashes = self._hashes(request, past)
        for entry in range(first * self.groups, past * self.groups):
            index, group = divmod(entry, self.groups)
            self.pool.publish(request.blocks[entry], _of_group(hashes[index], group))

    def _cached_prefix(self, request: Request) -> list[int]:
        """Return the longest table in which every block that the next token sees is cached."""
        table: list[int] = []
        last_missing = [-1] * self.groups
        longest = 0
        for index, digest in enumerate(self._reusable_hashes(request)):
            for group, window in enumerate(self.windows):
                block = self.pool.find(_of_group(digest, group))
                if block is None and window is None:
                    return table[:longest]
                if block is None:
                    last_missing[group] = index
                table.append(NEVER_HELD if block is None else block)
            firsts = self._first_kept((index + 1) * self.block_size)
            if all(missing < first for missing, first in zip(last_missing, firsts, strict=True)):
                longest = len(table)
        return table[:longest]


def _of_group(digest: bytes, group: int) -> bytes:
    return digest + bytes([group])
