"""Numbers the points of a panel so that no label covers another label, or a point."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

FONT_SIZE = 8
# Lengths are in points, of 1/72 inch.
CHARACTER_WIDTH = 5.3
LABEL_HEIGHT = 9.5
MARKER_RADIUS = 3.5
DISTANCES = (11, 19, 28, 40, 56, 75, 100)
ANGLES = np.radians([45, 135, -45, -135, 0, 180, 90, -90, 22, 158, -22, -158, 68, 112, -68, -112])
MOST_IN_LABEL = 4  # numbers in a line
LEADER = {"arrowstyle": "-", "color": "0.2", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
BACKING = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0}


def number_points(panel: Axes, points: Mapping[int, tuple[float, float]]) -> None:
    """Call it once the layout is fixed. Points that coincide share a label, as in "7, 8"."""
    per_pixel = 72 / panel.figure.dpi
    numbers = np.array(list(points))
    places = panel.transData.transform(list(points.values())) * per_pixel
    frame = Bbox(panel.get_window_extent().get_points() * per_pixel)
    taken = [Bbox([place - MARKER_RADIUS, place + MARKER_RADIUS]) for place in places]

    unlabelled = np.ones(len(points), bool)
    for index, point in enumerate(points.values()):
        if not unlabelled[index]:
            continue
        coincide = unlabelled & (np.hypot(*(places - places[index]).T) < MARKER_RADIUS)
        unlabelled &= ~coincide
        members = [str(number) for number in numbers[coincide]]
        lines = [
            ", ".join(members[first : first + MOST_IN_LABEL])
            for first in range(0, len(members), MOST_IN_LABEL)
        ]
        width = CHARACTER_WIDTH * max(map(len, lines))
        height = LABEL_HEIGHT * len(lines)
        if box := _free_box(places[index], width, height, frame, taken):
            taken.append(box.padded(CHARACTER_WIDTH, 0))  # or "6" beside "2" reads as 62
            panel.annotate(
                "\n".join(lines),
                xy=point,
                xytext=tuple(box.get_points().mean(axis=0) - places[index]),
                textcoords="offset points",
                ha="center",
                va="center",
                fontsize=FONT_SIZE,
                arrowprops=LEADER,
                bbox=BACKING,
            )


def _free_box(
    place: np.ndarray, width: float, height: float, frame: Bbox, taken: list[Bbox]
) -> Bbox | None:
    """The nearest one inside the frame."""
    half = np.array([width, height]) / 2
    for distance in DISTANCES:
        for angle in ANGLES:
            direction = np.array([np.cos(angle), np.sin(angle)])
            centre = place + direction * distance + direction / abs(direction).max() * half
            box = Bbox([centre - half, centre + half])
            inside = frame.contains(*box.min) and frame.contains(*box.max)
            if inside and not box.count_overlaps(taken):
                return box
    return None
