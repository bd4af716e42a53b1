"""Compares two points' figures as a ratio, and each point of a sweep with its baseline."""

from collections.abc import Sequence
from dataclasses import replace

from batchline_lab.measure.metrics import SPREAD_OF
from batchline_lab.results.point_result import PointResult, Ratio
from batchline_lab.results.record import Config, PointRecord, flatten, spelling, swept_axes

NEAR_TIE = 0.01
# Without an interval, a gap must pass these shares of the larger figure.
TAIL_LUCK = 0.10  # an allowance, not a measurement
DRIFT = 0.30  # between identical real runs: see docs/results.md
BASELINE = "baseline."


def ratio(point: PointResult, base: PointResult, metric: str) -> Ratio | None:
    """Return the point's figure over the base's, or None if the base's is 0 or undefined."""
    if not base.metrics.get(metric) or point.metrics.get(metric) is None:
        return None
    value = point.figure(metric) / base.figure(metric)
    whole = metric.removesuffix("_per_gpu")  # which chance moves by the same factor
    of_whole = point.figure(whole) / base.figure(whole)
    interval = point.spread.over(base.spread, whole).around(of_whole, whole)
    return Ratio(value, *(end * (value / of_whole) for end in interval or ()))


def clearly_differs(first: PointResult, second: PointResult, metric: str) -> bool:
    """Return whether the metric differs by enough to matter, and by more than any known chance."""
    found = ratio(second, first, metric)
    if found and found.low and found.high and found.low <= 1 <= found.high:
        return False
    if found and found.low:
        min_share = NEAR_TIE
    elif "measured" in (first.facts["timing"], second.facts["timing"]):
        min_share = DRIFT
    else:
        min_share = TAIL_LUCK if metric.startswith("p99") else NEAR_TIE
    tolerance = first.settings.get("capacity.tolerance")
    if metric.startswith("capacity_rps") and isinstance(tolerance, float):
        min_share = max(min_share, tolerance)  # a search is no finer than this
    smaller, larger = sorted([first.figure(metric), second.figure(metric)])
    return larger - smaller > min_share * larger


def with_baselines(
    records: Sequence[PointRecord], results: Sequence[PointResult]
) -> list[PointResult]:
    """Give each point its ratios to the point that differs only in the baseline's settings."""
    typed = [flatten(record["config"]) for record in records]
    named = next(filter(None, map(_baseline_settings, typed)), None)
    if named is None:
        return list(results)
    # With fixed GPUs, the number of replicas follows from other settings.
    derived = ["replicas"] if all(settings.get("gpus") for settings in typed) else []
    others = [axis for axis in swept_axes(records) if axis not in (*named, *derived)]

    def place(settings: Config) -> tuple[str, ...]:
        return tuple(spelling(settings.get(axis)) for axis in others)

    baselines = {
        place(settings): result
        for settings, result in zip(typed, results, strict=True)
        if result.is_timed and all(spelling(settings.get(name)) == named[name] for name in named)
    }
    compared = []
    for settings, result in zip(typed, results, strict=True):
        base = baselines.get(place(settings))
        if base is result:
            result = replace(result, is_baseline=True)
        if base and result.is_timed:
            ratios = {metric: ratio(result, base, metric) for metric in SPREAD_OF}
            result = replace(result, ratios={name: each for name, each in ratios.items() if each})
        compared.append(result)
    return compared


def _baseline_settings(settings: Config) -> dict[str, str]:
    return {
        name.removeprefix(BASELINE): spelling(value)
        for name, value in settings.items()
        if name.startswith(BASELINE)
    }
