from itertools import combinations, takewhile
from random import Random

import pytest

from batchline.scheduling.shared_prefixes import (
    MIN_SHARED_KEYS,
    CascadeRule,
    shared_prefixes,
    widest_window,
)

BLOCK = 16
MIN_SAVED_KEYS = 2048


def table(*runs):
    """Each run is (its first block id, how many)."""
    return tuple(block for first, count in runs for block in range(first, first + count))


def found(tables, cached=None, block_size=BLOCK, window=None):
    cached = cached or [len(each) * block_size - 1 for each in tables]
    prefixes = shared_prefixes(tables, cached, CascadeRule(block_size, window, MIN_SAVED_KEYS))
    return sorted((list(prefix.members), prefix.keys) for prefix in prefixes)


def test_several_groups_and_a_loner():
    starts = [0, 5000, 0, 9000, 5000, 0]
    tables = [table((start, 100), (20000 + seq, 1)) for seq, start in enumerate(starts)]
    assert found(tables) == [([0, 2, 5], 1600), ([1, 4], 1600)]


@pytest.mark.parametrize(
    ("common", "expected"),
    [(8, [([0, 1], 1728), ([2, 3], 1728)]), (201, [([0, 1, 2, 3], 3216)])],
)
def test_a_common_start_gives_way_to_longer_prefixes_if_they_save_more(common, expected):
    tables = [table((0, common), (1000 * (1 + seq // 2), 100), (9000 + seq, 1)) for seq in range(4)]
    assert found(tables) == expected


def test_sharing_that_is_too_short_or_too_little_is_left():
    def sharing(seqs, keys):
        return found([table((0, keys), (9000 + seq, 1)) for seq in range(seqs)], [keys] * seqs, 1)

    assert sharing(500, MIN_SHARED_KEYS)
    assert not sharing(500, MIN_SHARED_KEYS - 1)
    assert sharing(2, MIN_SAVED_KEYS)
    assert not sharing(2, MIN_SAVED_KEYS - 1)
    assert not sharing(0, 100)


def test_a_block_that_a_member_has_not_filled_stays_in_the_tails():
    assert found([table((0, 200))] * 2, cached=[3199, 3183]) == [([0, 1], 3168)]


def test_a_sequence_that_has_outgrown_the_window_joins_no_group():
    """With 4,095 keys cached, this step's is the last that fits."""
    tables = [table((0, 200), (1000 * (1 + seq), 57)) for seq in range(3)]
    assert found(tables, cached=[4095, 4096, 4000], window=4096) == [([0, 2], 3200)]


def test_a_thousand_nested_prefixes():
    tables = [table((0, 8 + seq), (5000 + seq, 2)) for seq in range(1000)]
    ((members, keys),) = found(tables)
    assert len(members) > 900
    assert keys == (8 + min(members)) * BLOCK


def test_the_widest_window():
    assert widest_window([128, None, 128]) is None
    assert widest_window([128, 4096]) == 4096


def common_keys(tables, block_size):
    columns = zip(*(each[:-1] for each in tables), strict=False)
    return block_size * len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


@pytest.mark.parametrize("seed", range(30))
def test_groups_are_disjoint_and_truly_share_and_beat_any_pair(seed):
    draw = Random(seed)
    tables = []
    for _ in range(draw.randint(2, 9)):
        start = draw.choice(tables)[: draw.randint(0, 12)] if tables else ()
        tables.append(start + table((1000 * len(tables), draw.randint(1, 9))))
    groups = found(tables, block_size=2048)

    members = [member for group, _ in groups for member in group]
    assert len(members) == len(set(members))
    for group, keys in groups:
        assert keys == common_keys([tables[member] for member in group], 2048)
    best_pair = max(common_keys(pair, 2048) for pair in combinations(tables, 2))
    assert sum((len(group) - 1) * keys for group, keys in groups) >= best_pair
