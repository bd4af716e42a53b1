"""Groups the decodes that attend to a shared prefix together, for the runtime and the simulator.

Sequences share a prefix where their tables begin with the same blocks. Each joins one group at the
most, and the groups are those that leave the most keys unread.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

Blocks = tuple[int, ...]

MIN_SHARED_KEYS = 128  # fewer would not pay for a member's second pass and its merge
# Over all of a step's groups, in one layer. Less would not pay for a cascade's added launches.
MIN_SAVED_KEYS_ON_CPU = 4096
MIN_SAVED_BYTES_ON_GPU = 2**26  # 20 us of an H100's bandwidth
MAX_FORKS = 16  # on the way to a group, which bounds the search


class SharedPrefix(NamedTuple):
    members: Sequence[int]  # as indices of the sequences
    keys: int  # whole blocks

    @property
    def saved_keys(self) -> int:
        return (len(self.members) - 1) * self.keys


class CascadeRule(NamedTuple):
    block_size: int
    window: int | None  # of the layers that attend to prefixes together
    min_saved_keys: int
    layer_groups: int = 1  # whose tables are interleaved. The first has the widest window


def cascade_rule(
    block_size: int,
    windows: Iterable[int | None],
    bytes_per_key: int,
    on_gpu: bool,
    layer_groups: int = 1,
) -> CascadeRule:
    """Return when a cascade pays. `bytes_per_key` counts K and V, of one layer on one device."""
    min_keys = MIN_SAVED_BYTES_ON_GPU // bytes_per_key if on_gpu else MIN_SAVED_KEYS_ON_CPU
    return CascadeRule(
        block_size, widest_window(windows), min_saved_keys=min_keys, layer_groups=layer_groups
    )


def widest_window(windows: Iterable[int | None]) -> int | None:
    """Return the layers' widest window. Only the layers that have it take part in a cascade."""
    return max(windows, key=lambda window: window or math.inf)


def shared_prefixes(
    blocks: Sequence[Blocks], cached: Sequence[int], rule: CascadeRule
) -> list[SharedPrefix]:
    """Return the groups of sequences that share a prefix, or none if sharing does not pay.

    `cached` counts each sequence's keys before this step's. A sequence that has outgrown the window
    sees a part of the prefix of its own, and joins no group.
    """
    block_size, window, min_saved_keys, groups = rule
    candidates = [
        index
        for index, keys in enumerate(cached)
        if keys >= MIN_SHARED_KEYS and (window is None or keys < window)
    ]
    full_blocks = {
        index: blocks[index][: cached[index] // block_size * groups : groups]
        for index in candidates
    }
    found = _Search(full_blocks, block_size).below_fork(candidates, depth=0, forks=0)
    return found if _saved(found) >= min_saved_keys else []


class _Search(NamedTuple):
    """The search walks down the tree that the block tables form."""

    blocks: dict[int, Blocks]
    block_size: int

    def below_fork(self, members: Sequence[int], depth: int, forks: int) -> list[SharedPrefix]:
        """Return the best groups among the members that agree in their block at `depth`."""
        branches = defaultdict(list)
        for index in members:
            if len(self.blocks[index]) > depth:
                branches[self.blocks[index][depth]].append(index)
        shared = [branch for branch in branches.values() if len(branch) > 1]
        return [prefix for branch in shared for prefix in self._best(branch, forks + 1)]

    def _best(self, members: Sequence[int], forks: int) -> list[SharedPrefix]:
        """Return one group of all members, or smaller groups with longer prefixes if better."""
        depth = _common_length([self.blocks[index] for index in members])
        together = SharedPrefix(members, keys=depth * self.block_size)
        apart = self.below_fork(members, depth, forks) if forks < MAX_FORKS else []
        if together.keys >= MIN_SHARED_KEYS and together.saved_keys >= _saved(apart):
            return [together]
        return apart


def _common_length(tables: Sequence[Blocks]) -> int:
    """Return the length of the tables' common prefix: that of the first and last in order."""
    first = min(tables)
    differences = compress(count(), map(ne, first, max(tables)))
    return next(differences, len(first))


def _saved(prefixes: Iterable[SharedPrefix]) -> int:
    return sum(prefix.saved_keys for prefix in prefixes)
