"""A sweep's figures. They use no pyplot, so they need no display and keep no state."""

import io
from collections.abc import Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from batchline_lab.measure.records import SLOT_STATES, Columns
from batchline_lab.results.answers import Row, describe, merit, pareto_front, show
from batchline_lab.results.store import write_atomically

POLICY_COLOURS = {"continuous": "#0072B2", "dynamic": "#E69F00", "static": "#D55E00"}
OTHER_COLOUR = "#009E73"
LABELS = {
    "output_throughput": "Output tokens/s",
    "capacity_rps": "Capacity (requests/s)",
    "p99_ttft_ms": "P99 TTFT (ms)",
    "p99_itl_ms": "P99 ITL (ms)",
    "p99_e2el_ms": "P99 end-to-end latency (ms)",
}
MOST_HEAT_MAPS = 6
MOST_IN_KEY = 32
MOST_IN_LABEL = 4
LABEL_REACH = 0.03  # a label's height, as a fraction of its panel


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib would read it as mathematics


def _save(figure: Figure, path: Path, title: str) -> None:
    figure.suptitle(_literal(title), fontsize=10)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120, bbox_inches="tight")
    write_atomically(path, image.getvalue())


def caption(rows: Sequence[Row]) -> str:
    return "; ".join(
        dict.fromkeys(f"{row['model']}, {row['timing']} on {row['device']}" for row in rows)
    )


def number_points(panel: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Points too close for a label each share one, as in "7, 8"."""
    panel.autoscale_view()
    places = (panel.transScale + panel.transLimits).transform(points)  # as fractions of the panel
    unlabelled = np.ones(len(points), bool)
    for index, point in enumerate(points):
        if unlabelled[index]:
            near = np.flatnonzero(
                unlabelled & (abs(places - places[index]) < LABEL_REACH).all(axis=1)
            )
            unlabelled[near] = False
            text = ", ".join(str(member + 1) for member in near[:MOST_IN_LABEL]) + "…" * (
                len(near) > MOST_IN_LABEL
            )
            panel.annotate(text, point, xytext=(5, 4), textcoords="offset points", fontsize=8)


def plot_throughput_latency(rows: Sequence[Row], axes: Sequence[str], path: Path) -> None:
    figure, gain = Figure((12, 4), layout="constrained"), merit(rows)
    for panel, latency in zip(
        figure.subplots(1, 3, sharey=True),
        ("p99_ttft_ms", "p99_itl_ms", "p99_e2el_ms"),
        strict=True,
    ):
        points = [(row[latency] or 0.0, row[gain]) for row in rows]
        on_front = pareto_front([(x, -y) for x, y in points])
        front = sorted(point for point, kept in zip(points, on_front, strict=True) if kept)
        panel.step(
            *zip(*front, strict=True), where="post", color="0.6", linewidth=1, label="Pareto front"
        )
        for number, (row, point) in enumerate(zip(rows, points, strict=True), 1):
            colour = POLICY_COLOURS.get(row["policy"], OTHER_COLOUR)
            style = {"marker": "*", "markersize": 13} if row["best"] else {"marker": "o"}
            face = colour if row["meets_slo"] else "white"
            label = (
                _literal(f"{number}: {describe(row, axes)}") if len(rows) <= MOST_IN_KEY else None
            )
            spread = {"xerr": row.get(f"{latency}_std"), "yerr": row.get(f"{gain}_std")}
            panel.errorbar(
                *point,
                color=colour,
                markerfacecolor=face,
                linestyle="",
                label=label,
                **spread,
                **style,
            )
        if limit := rows[0].get(f"slo.{latency.removeprefix('p99_')}"):
            panel.axvline(limit, color="0.2", linestyle=":")
        if 0 < 30 * min(points)[0] < max(points)[0]:
            panel.set_xscale("log")
        number_points(panel, points)
        panel.set_xlabel(LABELS[latency])
        panel.grid(alpha=0.25)
    figure.axes[0].set_ylabel(LABELS[gain])
    key: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "ncols": 3,
        "fontsize": 8,
        "frameon": False,
    }
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        title="star: best; hollow: misses a limit",
        **key,
    )
    _save(figure, path, caption(rows))


def _levels(rows: Sequence[Row], axis: str) -> list[Any]:
    levels = list(dict.fromkeys(row.get(axis) for row in rows))
    numeric = all(level is None or isinstance(level, int | float) for level in levels)
    return (
        sorted(levels, key=lambda level: np.inf if level is None else level) if numeric else levels
    )


def plot_heat_maps(rows: Sequence[Row], axes: Sequence[str], path: Path) -> None:
    """One row of maps per pair of axes. A cell is the mean over the other axes."""
    pairs, metrics = (
        list(islice(combinations(axes, 2), MOST_HEAT_MAPS)),
        (merit(rows), "p99_ttft_ms", "p99_itl_ms"),
    )
    figure = Figure((12, 3 * len(pairs) + 0.4), layout="constrained")
    for panels, (down, across) in zip(
        figure.subplots(len(pairs), 3, squeeze=False), pairs, strict=True
    ):
        ys, xs = _levels(rows, down), _levels(rows, across)
        for panel, metric in zip(panels, metrics, strict=True):
            cells = np.full((len(ys), len(xs)), np.nan)
            for y, x in np.ndindex(cells.shape):
                values = [
                    r[metric]
                    for r in rows
                    if (r.get(down), r.get(across)) == (ys[y], xs[x]) and r[metric] is not None
                ]
                if values:
                    cells[y, x] = np.mean(values)
                    text = f"{cells[y, x]:,.0f}" if cells[y, x] >= 100 else f"{cells[y, x]:.3g}"
                    panel.text(
                        x,
                        y,
                        text,
                        ha="center",
                        va="center",
                        fontsize=8,
                        bbox={"facecolor": "white", "linewidth": 0, "pad": 1.5},
                    )
            panel.imshow(
                cells,
                cmap="Greens" if metric == metrics[0] else "Oranges",
                aspect="auto",
                origin="lower",
            )
            panel.set_xticks(range(len(xs)), [_literal(show(level)) for level in xs])
            panel.set_yticks(range(len(ys)), [_literal(show(level)) for level in ys])
            panel.set(xlabel=across, ylabel=down, title=LABELS[metric])
    _save(figure, path, caption(rows) + ("; means over the other axes" if len(axes) > 2 else ""))


def draw_timeline(panel: Axes, slots: Columns, colour: str, numbered: bool = True) -> list[Patch]:
    """Neighbouring requests in a slot alternate in shade. Returns the key."""
    base, width = np.array(to_rgb(colour)), int(slots["step"].max()) + 1
    shades = np.array([(0.1, 0.1, 0.1), base, (0.8, 0.8, 0.8), (0.8, 0.47, 0.65), 0.5 + base / 2])
    image = np.ones((int(slots["slot"].max()) + 1, width, 3))
    for slot in range(len(image)):
        steps, requests, states = (
            slots[name][slots["slot"] == slot] for name in ("step", "request", "state")
        )
        begins = np.diff(requests, prepend=-1) != 0
        image[slot, steps] = shades[np.where((states == 1) & (begins.cumsum() % 2 == 0), 4, states)]
        for request in np.unique(requests) if numbered and len(image) <= 32 else ():
            held = steps[(requests == request) & (states != 2)]
            if len(held) > width / 50:
                panel.text(
                    np.median(held),
                    slot,
                    str(request),
                    ha="center",
                    va="center",
                    fontsize=7,
                    color="white",
                )
    panel.imshow(image, aspect="auto", interpolation="nearest")
    panel.set(xlabel="Step", ylabel="Slot")
    panel.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return [
        Patch(color=tuple(shades[index]), label=SLOT_STATES[index])
        for index in np.unique(slots["state"])
    ]


def plot_timeline(slots: Columns, row: Row, path: Path) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    key = draw_timeline(figure.subplots(), slots, POLICY_COLOURS.get(row["policy"], OTHER_COLOUR))
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False)
    _save(
        figure,
        path,
        f"Which request held which slot: {describe(row, ('policy', 'chunk_size', 'max_num_seqs'))}\n{caption([row])}",
    )
