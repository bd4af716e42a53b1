"""A point's figures and intervals, from those of its repeats."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchline_lab.measure.intervals import Interval, margin
from batchline_lab.measure.metrics import SPREAD_OF, Figures


def combine(repeats: Sequence[Mapping[str, float]], independent: bool = False) -> Figures:
    """Means, with `_std` (the sample standard deviation) where there are several repeats.

    Only `independent` repeats, which draw new requests, narrow the interval of a single run.
    """
    samples = {name: [repeat[name] for repeat in repeats] for name in repeats[0]}
    combined = {name: _mean(values) for name, values in samples.items()}
    if "capacity_is_upper_bound" in samples:
        combined["capacity_is_upper_bound"] = any(samples["capacity_is_upper_bound"])
    if len(repeats) == 1:
        return combined

    for name in SPREAD_OF:
        if name in samples:
            combined[f"{name}_std"] = float(np.std(samples[name], ddof=1))
        if f"{name}_low" in samples:
            # Every search has the same resolution, and more of them do not refine it.
            narrows = independent and name != "capacity_rps"
            combined[f"{name}_low"], combined[f"{name}_high"] = _interval(
                values=samples[name],
                typical=Interval(combined[f"{name}_low"], combined[f"{name}_high"]),
                runs=len(repeats) if narrows else 1,
            )
    return combined


def _mean(values: Sequence[float]) -> float:
    if isinstance(values[0], bool):  # every repeat must meet the limits
        return all(values)
    if len(set(values)) == 1:  # a count stays an integer
        return values[0]
    return float(np.mean(values))


def _interval(values: Sequence[float], typical: Interval, runs: int) -> Interval:
    """The wider of what the runs show within themselves, and between them."""
    mean = _mean(values)
    between = margin(values)
    below = np.fmax(between, (mean - typical.low) / math.sqrt(runs))
    above = np.fmax(between, (typical.high - mean) / math.sqrt(runs))
    return Interval(float(np.maximum(0, mean - below)), float(mean + above))
