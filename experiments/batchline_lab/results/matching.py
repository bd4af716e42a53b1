"""Which point of one output folder corresponds to which of another."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batchline.checks import SettingError
from batchline_lab.results.axes import group_of, show
from batchline_lab.results.point_result import PointResult

NO_EFFECT = ("wandb", "plots", "study")


class Matching(NamedTuple):
    pairs: list[tuple[PointResult, PointResult]]
    axes: list[str]  # the settings that tell the points of a folder apart
    changed: list[str]  # those that are fixed in each folder, at different values
    unmatched: tuple[list[PointResult], list[PointResult]]


def match_points(firsts: Sequence[PointResult], seconds: Sequence[PointResult]) -> Matching:
    """By every setting that either folder varies, and that both record."""
    axes = []
    changed = []
    for name in _names(firsts):
        before = _values(firsts, name)
        after = _values(seconds, name)
        if not after or group_of(name) in NO_EFFECT:
            continue
        if len(before) > 1 or len(after) > 1:
            axes.append(name)
        elif before != after:
            changed.append(name)

    one = _by_settings(firsts, axes, folder="first")
    other = _by_settings(seconds, axes, folder="second")
    return Matching(
        pairs=[(one[key], other[key]) for key in one if key in other],
        axes=axes,
        changed=changed,
        unmatched=(
            [one[key] for key in one if key not in other],
            [other[key] for key in other if key not in one],
        ),
    )


def _names(results: Sequence[PointResult]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.settings))


def _values(results: Sequence[PointResult], name: str) -> set[str]:
    return {_spelling(result.settings[name]) for result in results if name in result.settings}


def _spelling(value: object) -> str:
    """`rate=2` and `rate=2.0` are one setting."""
    return show(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_settings(
    results: Sequence[PointResult], axes: Sequence[str], folder: str
) -> dict[tuple[str, ...], PointResult]:
    groups = defaultdict(list)
    for result in results:
        groups[tuple(_spelling(result.settings.get(axis)) for axis in axes)].append(result)
    for alike in groups.values():
        if len(alike) > 1:
            raise SettingError(
                f"points {alike[0].point} and {alike[1].point} of the {folder} folder are alike in "
                "every setting that both folders have: move one out of points/"
            )
    in_order = sorted(groups, key=lambda key: [(len(value), value) for value in key])
    return {key: groups[key][0] for key in in_order}
