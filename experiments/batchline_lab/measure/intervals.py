"""95% intervals, from the spread of independent runs. docs/results.md gives the method.

Every figure here is positive, so spreads are taken in logarithms. An interval is then the figure
divided and multiplied by one factor, and a comparison is a ratio.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from batchline_lab.measure.metrics import SPREAD_OF, Figures
from batchline_lab.workloads.resampling import STRETCHES

INTERVAL_RUNS = 10  # by default, for a simulated point that is small enough
MAX_REQUESTS = 3000
MAX_OUTPUT_TOKENS = 1_000_000
MAX_INPUT_TOKENS = 10_000_000
MIN_RUNS = 3  # two would give an interval five times as wide as the spread
SEED_STRIDE = 1_000_003  # so that no interval run has the seed of a repeat or of another point
# Real repeats run back to back, so they share the machine's slow drift and cannot average it away.
# This is its variance over theirs, as measured on one machine: see docs/results.md.
DRIFT_VARIANCE = 2.0


class Interval(NamedTuple):
    low: float
    high: float


class Spread(NamedTuple):
    """The runs that show how far chance moves a point's figures."""

    runs: Sequence[Figures] = ()
    averaged: int = 1  # the figures are means over this many runs
    is_resampled: bool = False  # the runs are of resamples of one trace
    is_real: bool = False

    @classmethod
    def of(
        cls,
        repeats: Sequence[Figures],
        interval_runs: Sequence[Figures],
        is_real: bool,
        has_trace: bool,
    ) -> "Spread":
        if is_real:
            return cls(repeats, averaged=len(repeats), is_real=True)
        if has_trace:
            return cls(interval_runs, is_resampled=True)
        return cls(interval_runs or repeats, averaged=len(repeats))

    def over(self, other: "Spread", metric: str) -> "Spread":
        """Return the spread of a ratio. Runs of one number share their luck, which then cancels."""
        if (len(self.runs), self.averaged) != (len(other.runs), other.averaged):
            return Spread()
        pairs = zip(self.values(metric), other.values(metric), strict=True)
        ratios = [{metric: own / base if base else None} for own, base in pairs]
        return Spread(
            runs=ratios,
            averaged=self.averaged,
            is_resampled=self.is_resampled or other.is_resampled,
            is_real=self.is_real or other.is_real,
        )

    def values(self, metric: str) -> list[float]:
        return [run.get(metric) or 0.0 for run in self.runs]

    def of_figure(self, figure: float, metric: str) -> Interval | None:
        """Return the interval of one point's figure, as opposed to a ratio's."""
        if not self.is_resampled:
            return self.around(figure, metric)
        if "ttft" in metric:  # rare bursts set it, and no resample shows those the trace missed
            return None
        # However many resamples there are, they know only the trace's few stretches. A ratio needs
        # no such allowance, as both of its points met the same stretches.
        return self.around(figure, metric, trace_degrees=1.5 * (STRETCHES - 1))

    def around(
        self, figure: float, metric: str, trace_degrees: float = math.inf
    ) -> Interval | None:
        """Return the interval for the mean of endless runs, or None if these cannot give one."""
        values = self.values(metric)
        if len(values) < MIN_RUNS or not all(value > 0 for value in (figure, *values)):
            return None
        degrees = 1 / (1 / (len(values) - 1) + 1 / trace_degrees)
        of_one_run = float(np.var(np.log(values), ddof=1))
        variance = of_one_run / self.averaged
        if self.is_real:
            variance += DRIFT_VARIANCE * of_one_run
        if self.is_resampled:
            variance *= STRETCHES / (STRETCHES - 1)
        factor = math.exp(stdtrit(degrees, 0.975) * math.sqrt(variance))
        low, high = figure / factor, figure * factor
        typical = geometric_mean(values)
        if not self.is_resampled and not low / factor <= typical <= high * factor:
            # The figure met something rare that these runs did not, so their spread misleads.
            return Interval(min(low, typical), max(high, typical))
        return Interval(low, high)


def default_interval_runs(requests: int, input_tokens: int, output_tokens: int) -> int:
    """Return the runs that a workload can afford. Not by seconds, which differ between points."""
    is_small = input_tokens <= MAX_INPUT_TOKENS and output_tokens <= MAX_OUTPUT_TOKENS
    return INTERVAL_RUNS if is_small and requests <= MAX_REQUESTS else 0


def combine(repeats: Sequence[Mapping[str, float]], spread: Spread, with_std: bool) -> Figures:
    """Return the repeats' means, with their intervals. `_std` is that of a single run."""
    samples = {name: [repeat[name] for repeat in repeats] for name in repeats[0]}
    combined = {name: _mean(values) for name, values in samples.items()}
    if "capacity_is_upper_bound" in samples:
        combined["capacity_is_upper_bound"] = any(samples["capacity_is_upper_bound"])
    for name in filter(samples.__contains__, SPREAD_OF):
        bounds = spread.of_figure(combined[name], name) or (math.nan, math.nan)
        combined[f"{name}_low"], combined[f"{name}_high"] = bounds
        if with_std:
            values = samples[name] + (spread.values(name) if spread.is_resampled else [])
            combined[f"{name}_std"] = float(np.std(values, ddof=1))
    return combined


def _mean(values: Sequence[float]) -> float:
    if isinstance(values[0], bool):  # every repeat must meet the limits
        return all(values)
    if len(set(values)) == 1:  # a count stays an integer
        return values[0]
    return float(np.mean(values))
