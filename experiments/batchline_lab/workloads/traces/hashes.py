"""Reads the hashes of prompts' blocks, and finds how many tokens one covers."""

import math
from collections import defaultdict
from itertools import count

from batchline_lab.workloads.traces.numbers import parse_ids
from batchline_lab.workloads.traces.table import Column

SIZES = [2**power for power in range(15)]
MIN_SHARE = 0.9  # of rows that a size must fit
DISTINCT_SEEDS = 2**63  # that SyntheticPrompt tells apart

Hashes = tuple[int, ...]


def read_hashes(column: Column) -> list[Hashes]:
    """Hashes that are too wide to be seeds are numbered anew, so that no two become one."""
    rows = column.parse(parse_ids)
    if all(min(hashes) >= 0 and max(hashes) < DISTINCT_SEEDS for hashes in rows if hashes):
        return rows
    numbers: dict[int, int] = defaultdict(count().__next__)
    return [tuple(numbers[block] for block in hashes) for hashes in rows]


def tokens_per_hash(column: Column, rows: list[tuple[int, int]], customary: int) -> tuple[int, str]:
    """Return the size and its reason, from each row's prompt tokens and number of hashes.

    `customary` is the format's size, or 0.
    """
    telling = [(tokens, hashes) for tokens, hashes in rows if hashes > 1]  # one fits a larger size
    if not rows or (customary and (not telling or _fits(telling, customary))):
        return customary, "the format's"

    fitting = [size for size in SIZES if telling and _fits(telling, size)]
    surplus = [hashes - math.ceil(tokens / (customary or 1)) for tokens, hashes in telling]
    if len(fitting) == 1 and (not customary or fitting[0] < customary):
        return fitting[0], "from the rows' lengths"
    # Hashes may cover only a prefix, or one more block for the output.
    if customary and not fitting and max(surplus) <= 1:
        return customary, "the format's, though the rows' lengths do not fit it"
    raise column.error(
        "ambiguous: the prompts' lengths do not settle the size of a block; "
        "set workload.hash_tokens to the tokens that one hash covers"
    )


def _fits(rows: list[tuple[int, int]], size: int) -> bool:
    """A last, partial block may have a hash or not."""
    fitting = sum(tokens // size <= hashes <= math.ceil(tokens / size) for tokens, hashes in rows)
    return fitting >= MIN_SHARE * len(rows)
