"""Another sample of a trace's traffic, for a simulated repeat: a circular block bootstrap."""

import math
from itertools import pairwise

import numpy as np

from batchline_lab.measure.intervals import BATCHES
from batchline_lab.workloads.traces import Trace


def resample_trace(trace: Trace, seed: int) -> Trace:
    """Draw as many conversations, in stretches that keep their own order and gaps.

    Most are of one request.
    """
    requests = trace.requests
    openings = [index for index, request in enumerate(requests) if request.think_s is None]
    conversations = [requests[first:past] for first, past in pairwise([*openings, len(requests)])]
    count = len(conversations)
    length = math.ceil(count / BATCHES)
    random = np.random.default_rng(seed)
    if any(request.hashes or request.prompt is not None for request in requests):
        # A prompt that was drawn twice would hit the prefix cache, so each is drawn once.
        order = np.roll(np.arange(count), random.integers(count))
        stretches = np.split(order, np.arange(length, count, length))
        drawn = np.concatenate([stretches[index] for index in random.permutation(len(stretches))])
    else:
        starts = random.integers(count, size=BATCHES)
        drawn = (starts[:, None] + np.arange(length)).ravel()[:count] % count

    if requests[0].time is None:
        return trace._replace(requests=[turn for index in drawn for turn in conversations[index]])
    recorded = np.array([requests[index].time for index in openings])
    mean_gap = (recorded[-1] - recorded[0]) / max(1, count - 1)
    gaps = np.diff(recorded, prepend=recorded[0] - mean_gap)[drawn]
    times = np.concatenate([[0.0], gaps[1:].cumsum()])
    return trace._replace(
        requests=[
            turn._replace(time=float(time))
            for index, time in zip(drawn, times, strict=True)
            for turn in conversations[index]
        ]
    )
