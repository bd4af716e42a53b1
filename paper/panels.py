"""The figures' shared style."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from study_tables import Row

STYLE: dict[Any, Any] = {
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 6.5,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "lines.markersize": 3,
    "lines.linewidth": 1.1,
    "errorbar.capsize": 1.5,
}
# For anything that is not a policy, so that blue, orange and red always mean one.
OTHER_COLOURS = ("#009E73", "#7B3294", "#555555", "#CC79A7")
CHUNK = "Chunk size (tokens)"


def grid(rows: int, columns: int, height: float = 1.7) -> tuple[Figure, list[Axes]]:
    figure = Figure((7.2, height * rows), layout="constrained")
    figure.subplots(rows, columns)
    return figure, figure.axes


def line(
    panel: Axes, rows: Sequence[Row], x: str, y: str, scale: float = 1.0, **style: Any
) -> None:
    """Error bars are the standard deviation over repeats. A setting of null is drawn one doubling past the last."""
    last = max(row[x] for row in rows if row[x] < math.inf)
    xs = [row[x] if row[x] < math.inf else 2 * last for row in rows]
    spread = [row[f"{y}_std"] * scale for row in rows] if f"{y}_std" in rows[0] else None
    style.setdefault("marker", "o")
    panel.errorbar(xs, [row[y] * scale for row in rows], spread, **style)


def doubling_axis(panel: Axes, values: Sequence[float], label: str) -> None:
    last = max(value for value in values if value < math.inf)
    names = [
        "off" if v == math.inf else f"{v / 1024:g}k" if v >= 1024 else f"{v:g}" for v in values
    ]
    panel.set_xscale("log", base=2)
    panel.set_xticks([value if value < math.inf else 2 * last for value in values], names)
    panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    panel.set_xlabel(label)


def legend_beside(panel: Axes, **options: Any) -> None:
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), alignment="left", **options)


def log_y(panel: Axes) -> None:
    panel.set_yscale("log")
    low, high = panel.get_ylim()
    panel.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())


def bars(
    panel: Axes,
    names: Sequence[str],
    values: Sequence[float],
    colours: Any,
    text: str = "{:,.0f}",
    spread: Any = None,
) -> None:
    drawn = panel.barh(names, values, color=colours, xerr=spread)
    panel.bar_label(drawn, [text.format(value) for value in values], padding=2, fontsize=6.5)
    panel.invert_yaxis()
    panel.margins(x=0.25)
