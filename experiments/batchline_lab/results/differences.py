"""How much two points differ, with a 95% interval."""

import math
from typing import NamedTuple

import numpy as np

from batchline_lab.measure.intervals import margin, paired_margin
from batchline_lab.results.point_result import PointResult

NEAR_TIE = 0.01
# An allowance, not a measurement: a machine's drift slows every batch of a run alike, so one real
# run cannot tell it from an effect.
ONE_RUN_DRIFT = 0.10


class Difference(NamedTuple):
    """The second point's figure less the first's. The bounds are NaN where none are known."""

    value: float
    low: float
    high: float
    paired: bool

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(first: PointResult, second: PointResult, metric: str) -> Difference:
    """Paired where both served the same requests, so that the luck of the draw cancels."""
    half = _margin_in_pairs(first, second, metric)
    if half is None:
        return _unpaired_difference(first, second, metric)
    value = second.figure(metric) - first.figure(metric)
    return Difference(value, low=value - half, high=value + half, paired=True)


def _unpaired_difference(first: PointResult, second: PointResult, metric: str) -> Difference:
    before = first.figure(metric)
    after = second.figure(metric)
    one = first.interval(metric)
    other = second.interval(metric)
    if one is None or other is None:
        return Difference(after - before, low=math.nan, high=math.nan, paired=False)
    return Difference(
        value=after - before,
        low=after - before - math.hypot(after - other.low, one.high - before),
        high=after - before + math.hypot(other.high - after, before - one.low),
        paired=False,
    )


def clearly_differs(first: PointResult, second: PointResult, metric: str) -> bool:
    """By enough to matter, and by more than chance as far as the points record it."""
    least = ONE_RUN_DRIFT if first.is_one_real_run or second.is_one_real_run else NEAR_TIE
    gap = difference(first, second, metric)
    larger = max(first.figure(metric), second.figure(metric))
    return abs(gap.value) > least * larger and (gap.excludes_zero or math.isnan(gap.low))


def _margin_in_pairs(first: PointResult, second: PointResult, metric: str) -> float | None:
    one = first.batch_deviations(metric)
    other = second.batch_deviations(metric)
    if not one or not other or not _line_up(first, second):
        return None
    margins = [paired_margin(before, after) for before, after in zip(one, other, strict=False)]
    within = float(np.mean(margins))
    if len(first.repeats) < 2:
        return within
    if first.has_independent_repeats and second.has_independent_repeats:
        within /= math.sqrt(len(first.repeats))
    between = margin(np.subtract(second.each_repeat(metric), first.each_repeat(metric)))
    return max(within, between)


def _line_up(first: PointResult, second: PointResult) -> bool:
    """Whether their batches and repeats correspond. Any that do may be paired, alike or not."""

    def shape(result: PointResult) -> tuple[object, ...]:
        sent = result.figure("completed") + result.figure("failed")
        settings = result.settings
        return round(sent), len(result.repeats), settings.get("workload"), settings.get("seed")

    return shape(first) == shape(second)
