"""The host's half of split-KV decode: how finely to cut keys so that every SM has work.

A sequence with n visible keys is cut into min(most, ceil(n / keys)) nearly equal pieces. The device
works that out from the true length, so stale or missing lengths make a plan slower, never wrong.
"""

from math import ceil
from typing import NamedTuple

from batchline_kernels.options import Features

MAX_SPLITS = 64
MIN_SPLIT_KEYS = 256  # below this the scratch traffic passes 5% of the KV traffic at 4:1 GQA
PIECES_PER_SM = 8  # the last piece to finish then idles the other SMs for at most 1/8 of the time
INVARIANT_SPLIT_KEYS = 512


class SplitPlan(NamedTuple):
    keys: int  # per piece
    most: int  # pieces per sequence


def plan_splits(
    seqs: int,
    programs_per_seq: int,
    capacity: int,
    sms: int,
    features: Features,
) -> SplitPlan:
    """`capacity` is the number of keys that a row of the block table can address."""
    if features.num_splits is not None:
        return SplitPlan(keys=1, most=min(features.num_splits, MAX_SPLITS))

    longest = max(1, min(capacity, features.window or capacity))
    if features.batch_invariant:
        # `most` binds only at MAX_SPLITS, so the cuts depend on the sequence's own length alone.
        needed = ceil(longest / INVARIANT_SPLIT_KEYS)
        return SplitPlan(keys=INVARIANT_SPLIT_KEYS, most=min(needed, MAX_SPLITS))

    wanted_programs = PIECES_PER_SM * sms
    if features.host_kv_lens is None:
        wanted = ceil(wanted_programs / (seqs * programs_per_seq))
        possible = ceil(longest / MIN_SPLIT_KEYS)
        return SplitPlan(keys=MIN_SPLIT_KEYS, most=min(wanted, possible, MAX_SPLITS))

    lengths = [min(length, longest) for length in features.host_kv_lens]
    keys = max(MIN_SPLIT_KEYS, ceil(sum(lengths) * programs_per_seq / wanted_programs))
    needed = max(1, ceil(max(lengths) / keys))
    return SplitPlan(keys=keys, most=min(needed, MAX_SPLITS))
