"""One row of heat maps for each pair of swept settings. A cell is the mean over the other axes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, islice
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import JsonValue

from batchline_lab.results.answers import merit
from batchline_lab.results.axes import show
from batchline_lab.results.plots.style import LABELS, caption, literal, save
from batchline_lab.results.point_result import PointResult

MOST_PAIRS = 6


def plot_heat_maps(results: Sequence[PointResult], axes: Sequence[str], path: Path) -> None:
    pairs = list(islice(combinations(axes, 2), MOST_PAIRS))
    colour_maps = {merit(results): "Greens", "p99_ttft_ms": "Oranges", "p99_itl_ms": "Oranges"}
    figure = Figure((12, 3 * len(pairs) + 0.4), layout="constrained")
    grid = figure.subplots(len(pairs), len(colour_maps), squeeze=False)
    for panels, (down, across) in zip(grid, pairs, strict=True):
        for panel, metric in zip(panels, colour_maps, strict=True):
            _draw_map(
                panel,
                results,
                metric=metric,
                down=down,
                across=across,
                colour_map=colour_maps[metric],
            )
    title = caption(results)
    if len(axes) > 2:
        title += "; means over the other axes"
    save(figure, path, title)


def _draw_map(
    panel: Axes,
    results: Sequence[PointResult],
    metric: str,
    down: str,
    across: str,
    colour_map: str,
) -> None:
    rows = _levels(results, down)
    columns = _levels(results, across)
    samples = defaultdict(list)
    for result in results:
        if (value := result.metrics[metric]) is not None:
            row = rows.index(result.settings.get(down))
            column = columns.index(result.settings.get(across))
            samples[row, column].append(value)

    cells = np.full((len(rows), len(columns)), np.nan)
    for (row, column), values in sorted(samples.items()):
        mean = np.mean(values)
        cells[row, column] = mean
        panel.text(
            x=column,
            y=row,
            s=f"{mean:,.0f}" if mean >= 100 else f"{mean:.3g}",
            ha="center",
            va="center",
            fontsize=8,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1.5},
        )
    panel.imshow(cells, cmap=colour_map, aspect="auto", origin="lower")
    panel.set_xticks(range(len(columns)), [literal(show(level)) for level in columns])
    panel.set_yticks(range(len(rows)), [literal(show(level)) for level in rows])
    panel.set(xlabel=across, ylabel=down, title=LABELS[metric])


def _levels(results: Sequence[PointResult], axis: str) -> list[JsonValue]:
    """Numbers ascend, with null (no limit) last. Other values keep the grid's order."""
    levels = list(dict.fromkeys(result.settings.get(axis) for result in results))
    if all(isinstance(level, int | float | None) for level in levels):
        levels.sort(key=lambda level: level if isinstance(level, int | float) else math.inf)
    return levels
