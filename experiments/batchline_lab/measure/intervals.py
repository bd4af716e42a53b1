"""95% intervals from one run, by batch means. docs/results.md gives the method and its coverage.

Requests that share a queue are not independent, so the unit of chance is a batch: a long stretch
of consecutive requests.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from batchline_lab.measure.metrics import Limits, within_limits
from batchline_lab.measure.records import Columns

Floats = NDArray[np.float64]

# Few, so that a batch outlasts a queue's memory.
BATCHES = 6
QUANTILES = {"median": 0.5, "p99": 0.99}
MOST_JACKKNIFED = 200_000  # samples; more are thinned

# By metric, how far each batch alone would move it: [way of judging that, batch]. Two runs of one
# workload pair by these.
Deviations = dict[str, list[list[float]]]


class Interval(NamedTuple):
    low: float
    high: float


class Estimate(NamedTuple):
    interval: Interval
    deviations: Floats


class RunIntervals(NamedTuple):
    bounds: dict[str, float]  # `<metric>_low` and `<metric>_high`, NaN where there are none
    deviations: Deviations


def margin(values: Sequence[float] | Floats) -> float:
    """Half the width of Student's 95% interval for the mean of independent values."""
    return _student(len(values)) * _standard_error(values)


def paired_margin(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> float:
    """For the difference of a metric between two runs, from its `Deviations` in each."""
    return max(margin(way) for way in np.subtract(second, first))


def run_intervals(requests: Columns, gaps_ms: Floats, limits: Limits) -> RunIntervals:
    count = len(requests["e2el_ms"])
    batches = min(BATCHES, count)
    done = ~np.isnan(requests["e2el_ms"])
    # Failed requests keep their places, so that batches match between settings.
    batch = (np.arange(count) * batches // count)[done]
    completed = {name: column[done] for name, column in requests.items()}

    def total(values: ArrayLike) -> Floats:
        return np.bincount(batch, np.asarray(values), minlength=batches).astype(np.float64)

    seconds = total(_seconds_charged(completed))
    estimates = {
        "request_throughput": _ratio(total(np.ones(len(batch))), seconds),
        "output_throughput": _ratio(total(completed["output_tokens"]), seconds),
        "request_goodput": _ratio(total(1.0 * within_limits(completed, limits)), seconds),
    }
    for latency in ("ttft", "tpot", "itl", "e2el"):
        if latency == "itl":
            samples = gaps_ms
            sizes = total(completed["output_tokens"] - 1)
        else:
            defined = ~np.isnan(completed[f"{latency}_ms"])
            samples = completed[f"{latency}_ms"][defined]
            sizes = total(1.0 * defined)
        for statistic, estimate in _latency_estimates(samples, sizes).items():
            estimates[f"{statistic}_{latency}_ms"] = estimate

    result = RunIntervals(bounds={}, deviations={})
    for metric, estimate in estimates.items():
        low, high = estimate.interval if estimate else (math.nan, math.nan)
        result.bounds.update({f"{metric}_low": low, f"{metric}_high": high})
        if estimate:
            result.deviations[metric] = estimate.deviations.tolist()
    return result


def _student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))


def _standard_error(values: Sequence[float] | Floats) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _seconds_charged(requests: Columns) -> Floats:
    """Shares the duration out: a moment goes to those being served, or else to the next served."""
    count = len(requests["arrival_s"])
    starts = requests["arrival_s"] + requests["queue_ms"] / 1000
    ends = requests["arrival_s"] + requests["e2el_ms"] / 1000
    moments, index = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    first = index[:count]
    last = index[count:]
    starting = np.bincount(first, minlength=len(moments))
    ending = np.bincount(last, minlength=len(moments))

    # Of the stretch that leads up to each moment:
    length = np.diff(moments, prepend=0.0)
    served = np.cumsum(starting - ending) - (starting - ending)
    charge_so_far = np.cumsum(np.where(served > 0, length / served.clip(min=1), 0))
    idle = np.where(served > 0, 0, length / starting.clip(min=1))
    return np.asarray(charge_so_far[last] - charge_so_far[first] + idle[first])


def _residuals(amounts: Floats, sizes: Floats) -> Floats:
    """How far each batch pulls the ratio of the totals."""
    ratio = amounts.sum() / sizes.sum()
    return np.asarray((amounts - ratio * sizes) / sizes.mean())


def _ratio(amounts: Floats, sizes: Floats) -> Estimate | None:
    if np.count_nonzero(sizes) < 2:
        return None
    value = float(amounts.sum() / sizes.sum())
    deviations = _residuals(amounts, sizes)
    half = margin(deviations)
    return Estimate(Interval(max(0.0, value - half), value + half), deviations[None])


def _latency_estimates(samples: Floats, sizes: Floats) -> dict[str, Estimate | None]:
    """`samples` are in the order of their requests, and `sizes` says how many each batch has."""
    if len(samples) == 0 or np.count_nonzero(sizes) < 2:
        return dict.fromkeys(("mean", *QUANTILES))
    parts = np.split(samples, sizes.cumsum()[:-1].astype(int))
    ordered = np.sort(samples)
    return {
        "mean": _ratio(np.array([part.sum() for part in parts]), sizes),
        **{name: _quantile(parts, ordered, level) for name, level in QUANTILES.items()},
    }


def _quantile(parts: Sequence[Floats], ordered: Floats, level: float) -> Estimate:
    """Woodruff's method: an interval for the share above the quantile, read back as latencies."""
    value = _latency_at(ordered, level)
    sizes = np.array([len(part) for part in parts], np.float64)
    above = np.array([np.count_nonzero(part > value) for part in parts], np.float64)
    shares = _residuals(above, sizes)
    variance = level * (1 - level)
    # Never surer than independent samples would be.
    error = max(_standard_error(shares), math.sqrt(variance / len(ordered)))

    # In log odds, so that the interval stays within 0 and 1, and reaches further into a tail.
    odds = level / (1 - level)
    factor = math.exp(min(_student(len(parts)) * error / variance, math.log(len(ordered)) + 1))
    low = _latency_at(ordered, odds / (odds + factor))
    high = _latency_at(ordered, odds / (odds + 1 / factor))
    high += _beyond_the_sample(ordered, tail=1 / (1 + odds * factor))

    slope = (high - low) / (2 * _student(len(parts)) * error)

    # Shares are blind to how far the slowest samples lie out, so these two widen the interval.
    jackknife = _jackknife(parts, level)
    half = margin(jackknife)
    low = max(0.0, min(low, value - half))
    high = max(high, value + half, value + _margin_of_bursts(parts, level, above))
    return Estimate(Interval(low, high), np.stack([slope * shares, jackknife]))


def _jackknife(parts: Sequence[Floats], level: float) -> Floats:
    """How far each batch pulls the quantile, seen by leaving it out."""
    stride = math.ceil(sum(map(len, parts)) / MOST_JACKKNIFED)
    thinned = [part[::stride] for part in parts]
    without = np.array(
        [
            np.quantile(np.concatenate(thinned[:index] + thinned[index + 1 :]), level)
            for index in range(len(parts))
        ]
    )
    return np.asarray((len(parts) - 1) * (without.mean() - without))


def _margin_of_bursts(parts: Sequence[Floats], level: float, above: Floats) -> float:
    """A tail that comes from few batches is averaged over those alone."""
    if not above.any():
        return 0.0
    sources = above.sum() ** 2 / (above**2).sum()
    own = [np.quantile(part, level) for part in parts if len(part)]
    return margin(own) * math.sqrt(len(own) / sources)


def _latency_at(ordered: Floats, level: float) -> float:
    """As `numpy.quantile`, without another pass over millions of samples."""
    position = level * (len(ordered) - 1)
    below = math.floor(position)
    step = ordered[math.ceil(position)] - ordered[below]
    return float(ordered[below] + (position - below) * step)


def _beyond_the_sample(ordered: Floats, tail: float) -> float:
    """What to add for a tail rarer than the slowest sample, if it thins out exponentially."""
    unseen = -math.log(tail * len(ordered))
    if unseen <= 0:
        return 0.0
    slowest = ordered[-min(len(ordered), 6) :]
    return unseen * float(np.mean(slowest[1:] - slowest[0]))
