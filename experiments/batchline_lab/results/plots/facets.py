"""Splits points into panels that hide no setting, and names their settings in few characters."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batchline_lab.results.answers import CONDITIONS
from batchline_lab.results.axes import group_of, show
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.shown import clip

MOST_FACETS = 12
MOST_IN_VALUE = 24


class Facets(NamedTuple):
    groups: list[list[PointResult]]
    total: int  # before the limit

    def omission(self) -> str | None:
        if len(self.groups) == self.total:
            return None
        return f"only the best {len(self.groups)} of {self.total:,} rows of panels are drawn"


def split(results: Sequence[PointResult], names: Sequence[str]) -> list[list[PointResult]]:
    """The points that agree on these settings, in the grid's order."""
    groups = defaultdict(list)
    for result in results:
        groups[result.describe(names)].append(result)
    return list(groups.values())


def facets_of(
    results: Sequence[PointResult], names: Sequence[str], gain: str, room: int = MOST_FACETS
) -> Facets:
    groups = split(results, names)
    tops = [max(standing(result, gain) for result in group) for group in groups]
    ranked = sorted(range(len(groups)), key=tops.__getitem__, reverse=True)
    kept = sorted(ranked[: min(room, MOST_FACETS)])
    return Facets([groups[index] for index in kept], total=len(groups))


def standing(result: PointResult, gain: str) -> tuple[bool, bool, float]:
    """Where not every point fits, the highest are kept."""
    return result.best, result.meets_slo, result.figure(gain)


def scope_of_best(axes: Sequence[str]) -> str:
    """Points are ranked only under equal conditions, so several may be marked as the best."""
    conditions = [axis for axis in axes if group_of(axis) in CONDITIONS]
    return f" at its {', '.join(conditions)}" if conditions else ""


def level_of(result: PointResult, axis: str) -> str:
    return show(result.settings.get(axis))


def levels_of(results: Sequence[PointResult], axis: str) -> list[str]:
    """Numbers ascend, with null (no limit) last. Other values keep the grid's order."""
    values = [result.settings.get(axis) for result in results]
    if all(isinstance(value, int | float | None) for value in values):
        values.sort(key=lambda value: value if isinstance(value, int | float) else math.inf)
    return list(dict.fromkeys(map(show, values)))


class Names:
    """Long values are shortened, and those that differ still differ."""

    def __init__(self, results: Sequence[PointResult], axes: Sequence[str]) -> None:
        self._short = {axis: _shorten(levels_of(results, axis)) for axis in axes}

    def level(self, axis: str, level: str) -> str:
        return self._short[axis][level]

    def describe(self, result: PointResult, axes: Sequence[str]) -> str:
        return " ".join(f"{axis}={self.level(axis, level_of(result, axis))}" for axis in axes)


def _shorten(levels: Sequence[str]) -> dict[str, str]:
    # The folder that they are all in. commonpath() refuses values that are not paths of one kind.
    shared = os.path.commonprefix(levels).rfind("/") + 1  # noqa: RUF071
    short = [" ".join(level.splitlines()) for level in levels]
    if shared and max(map(len, levels)) > MOST_IN_VALUE:
        short = [f"…/{text[shared:]}" for text in short]
    short = [clip(text, MOST_IN_VALUE) for text in short]
    if len(set(short)) < len(short):
        short = [f"{text} ({number})" for number, text in enumerate(short, start=1)]
    return dict(zip(levels, short, strict=True))
