"""95% intervals, from one run and over repeats. docs/results.md gives the method and its coverage.

Requests that share a queue are not independent, so the unit of chance is a batch: a long stretch
of consecutive requests.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from batchline_lab.measure.metrics import SPREAD_OF, Figures, Limits, within_limits
from batchline_lab.measure.records import Columns
from batchline_lab.workloads.traces import Trace

Floats = NDArray[np.float64]

# Few, so that a batch outlasts a queue's memory.
BATCHES = 6
QUANTILES = {"median": 0.5, "p99": 0.99}
MAX_JACKKNIFED = 200_000  # samples; more are thinned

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
    """Return half the width of Student's 95% interval for the mean of independent values."""
    return _student(len(values)) * _standard_error(values)


def paired_margin(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> float:
    """Return the margin of a metric's difference between two runs, from their `Deviations`."""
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
    """Share out the run's time: a moment goes to the requests being served, or else to the next."""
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
    """Return how far each batch pulls the ratio of the totals."""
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
    """Estimate the mean and quantiles of `samples`, which are in batches of these `sizes`."""
    if len(samples) == 0 or np.count_nonzero(sizes) < 2:
        return dict.fromkeys(("mean", *QUANTILES))
    parts = np.split(samples, sizes.cumsum()[:-1].astype(int))
    ordered = np.sort(samples)
    return {
        "mean": _ratio(np.array([part.sum() for part in parts]), sizes),
        **{name: _quantile(parts, ordered, level) for name, level in QUANTILES.items()},
    }


def _quantile(parts: Sequence[Floats], ordered: Floats, level: float) -> Estimate:
    """Estimate a quantile by Woodruff's method: bound the share above it, then map to latencies."""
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
    """Return how far each batch pulls the quantile, seen by leaving that batch out."""
    stride = math.ceil(sum(map(len, parts)) / MAX_JACKKNIFED)
    thinned = [part[::stride] for part in parts]
    without = np.array(
        [
            np.quantile(np.concatenate(thinned[:index] + thinned[index + 1 :]), level)
            for index in range(len(parts))
        ]
    )
    return np.asarray((len(parts) - 1) * (without.mean() - without))


def _margin_of_bursts(parts: Sequence[Floats], level: float, above: Floats) -> float:
    """Return the margin of a tail that comes from few batches, averaged over those alone."""
    if not above.any():
        return 0.0
    sources = above.sum() ** 2 / (above**2).sum()
    own = [np.quantile(part, level) for part in parts if len(part)]
    return margin(own) * math.sqrt(len(own) / sources)


def _latency_at(ordered: Floats, level: float) -> float:
    """Return `numpy.quantile` of sorted samples, without another pass over millions of them."""
    position = level * (len(ordered) - 1)
    below = math.floor(position)
    step = ordered[math.ceil(position)] - ordered[below]
    return float(ordered[below] + (position - below) * step)


def _beyond_the_sample(ordered: Floats, tail: float) -> float:
    """Return how far a rare tail lies past the slowest sample, if it thins out exponentially."""
    unseen = -math.log(tail * len(ordered))
    if unseen <= 0:
        return 0.0
    slowest = ordered[-min(len(ordered), 6) :]
    return unseen * float(np.mean(slowest[1:] - slowest[0]))


def combine(repeats: Sequence[Mapping[str, float]], independent: bool = False) -> Figures:
    """Return the repeats' means, and their sample standard deviations (`_std`) if several ran.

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
    """Return the wider of the runs' own interval and the interval between the runs."""
    mean = _mean(values)
    between = margin(values)
    below = np.fmax(between, (mean - typical.low) / math.sqrt(runs))
    above = np.fmax(between, (typical.high - mean) / math.sqrt(runs))
    return Interval(float(np.maximum(0, mean - below)), float(mean + above))


def resample_trace(trace: Trace, seed: int) -> Trace:
    """Draw another sample of a trace's traffic, by a circular block bootstrap.

    It has as many conversations, in stretches that keep their own order and gaps.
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
