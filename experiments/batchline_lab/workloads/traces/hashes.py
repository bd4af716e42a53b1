"""How many tokens one hash covers. No file states it, but the rows' lengths bound it."""

import math
from collections.abc import Sequence

from batchline_lab.workloads.traces.layout import TraceRequest
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.source import TraceError

SIZES = [2**power for power in range(15)]
LEAST_SHARE = 0.9  # of rows that a size must fit


def tokens_per_hash(requests: Sequence[TraceRequest], customary: int, reading: Reading) -> int:
    """`customary` is the format's size, or 0."""
    rows = [
        (request.input_len, len(request.hashes))
        for request in requests
        if request.hashes and request.input_len and request.prompt is None
    ]
    if not rows:
        return customary
    telling = [(tokens, count) for tokens, count in rows if count > 1]  # one fits any larger size
    if customary and (not telling or _fits(telling, customary)):
        return _said(customary, "the format's", reading)

    fitting = [size for size in SIZES if telling and _fits(telling, size)]
    surplus = [count - math.ceil(tokens / (customary or 1)) for tokens, count in telling]
    if len(fitting) == 1 and (not customary or fitting[0] < customary):
        return _said(fitting[0], "from the rows' lengths", reading)
    # Hashes may cover only a prefix, or one more block for the output.
    if customary and not fitting and max(surplus) <= 1:
        return _said(customary, "the format's, though the rows' lengths do not fit it", reading)

    tokens, count = max(rows, key=lambda row: row[1])
    cause = (
        f"ambiguous: a prompt of {tokens:,} tokens has {count:,} hashes; "
        "set workload.hash_tokens to the tokens that one hash covers"
    )
    raise TraceError(reading.path, cause)


def _fits(rows: list[tuple[int, int]], size: int) -> bool:
    """A last, partial block may have a hash or not."""
    fitting = sum(tokens // size <= count <= math.ceil(tokens / size) for tokens, count in rows)
    return fitting >= LEAST_SHARE * len(rows)


def _said(size: int, reason: str, reading: Reading) -> int:
    reading.remark(f"One hash covers {size:,} tokens ({reason}); workload.hash_tokens sets it.")
    return size
