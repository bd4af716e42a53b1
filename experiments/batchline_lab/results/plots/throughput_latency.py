"""Throughput against three P99 latencies, with their Pareto fronts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batchline_lab.results.answers import merit, pareto_front
from batchline_lab.results.plots.style import LABELS, caption, colour_of, literal, save
from batchline_lab.results.point_result import PointResult

LATENCIES = ("p99_ttft_ms", "p99_itl_ms", "p99_e2el_ms")
MOST_IN_KEY = 32
MOST_IN_LABEL = 4
LABEL_REACH = 0.03  # a label's height, as a fraction of its panel
WIDEST_LINEAR_RATIO = 30


def plot_throughput_latency(
    results: Sequence[PointResult], axes: Sequence[str], path: Path
) -> None:
    figure = Figure((12, 4), layout="constrained")
    panels = figure.subplots(1, len(LATENCIES), sharey=True)
    gain = merit(results)
    for panel, latency in zip(panels, LATENCIES, strict=True):
        _draw_panel(panel, results, axes, latency, gain)
    panels[0].set_ylabel(LABELS[gain])
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        title="star: best; hollow: misses a limit",
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=3,
        fontsize=8,
        frameon=False,
    )
    save(figure, path, caption(results))


def _draw_panel(
    panel: Axes, results: Sequence[PointResult], axes: Sequence[str], latency: str, gain: str
) -> None:
    points = [(result.figure(latency), result.figure(gain)) for result in results]
    _draw_front(panel, points)
    for number, result in enumerate(results, start=1):
        colour = colour_of(result)
        label = literal(f"{number}: {result.describe(axes)}")
        panel.errorbar(
            x=result.figure(latency),
            y=result.figure(gain),
            xerr=result.metrics.get(f"{latency}_std"),
            yerr=result.metrics.get(f"{gain}_std"),
            color=colour,
            marker="*" if result.best else "o",
            markersize=13 if result.best else 6,
            markerfacecolor=colour if result.meets_slo else "white",
            linestyle="",
            label=label if len(results) <= MOST_IN_KEY else None,
        )
    limit = results[0].settings.get(f"slo.{latency.removeprefix('p99_')}")
    if isinstance(limit, int | float):
        panel.axvline(limit, color="0.2", linestyle=":")
    latencies = [result.figure(latency) for result in results]
    if 0 < WIDEST_LINEAR_RATIO * min(latencies) < max(latencies):
        panel.set_xscale("log")
    number_points(panel, points)
    panel.set_xlabel(LABELS[latency])
    panel.grid(alpha=0.25)


def _draw_front(panel: Axes, points: Sequence[tuple[float, float]]) -> None:
    on_front = pareto_front([(latency, -gain) for latency, gain in points])
    front = sorted(point for point, kept in zip(points, on_front, strict=True) if kept)
    latencies, gains = zip(*front, strict=True)
    panel.step(latencies, gains, where="post", color="0.6", linewidth=1, label="Pareto front")


def number_points(panel: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Points too close for a label each share one, as in "7, 8"."""
    panel.autoscale_view()
    places = (panel.transScale + panel.transLimits).transform(points)  # as fractions of the panel
    unlabelled = np.ones(len(points), bool)
    for index, point in enumerate(points):
        if not unlabelled[index]:
            continue
        within_reach = (abs(places - places[index]) < LABEL_REACH).all(axis=1)
        members = np.flatnonzero(unlabelled & within_reach)
        unlabelled[members] = False
        text = ", ".join(str(member + 1) for member in members[:MOST_IN_LABEL])
        if len(members) > MOST_IN_LABEL:
            text += "…"
        panel.annotate(text, point, xytext=(5, 4), textcoords="offset points", fontsize=8)
