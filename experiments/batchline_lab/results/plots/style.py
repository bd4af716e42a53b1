"""The colours and titles that the figures share."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from batchline_lab.results.files import write_atomically
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.shown import clip, printable

POLICY_COLOURS = {"continuous": "#0072B2", "dynamic": "#E69F00", "static": "#D55E00"}
OTHER_COLOUR = "#009E73"
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#6A3D9A", "#555555")
DPI = 120
WIDEST_LINEAR_RATIO = 30
MOST_IN_CAPTION = 300
MOST_IN_LINE = 110


class Plot(NamedTuple):
    figure: Figure
    omission: str | None = None  # what did not fit


def colour_of(result: PointResult) -> str:
    return POLICY_COLOURS.get(str(result.settings["policy"]), OTHER_COLOUR)


def literal(text: str) -> str:
    return printable(text).replace("$", r"\$")  # Matplotlib would read it as mathematics


def wrapped(*lines: str | None, width: int = MOST_IN_LINE) -> str:
    filled = [textwrap.fill(line, width, break_on_hyphens=False) for line in lines if line]
    return literal("\n".join(filled))


def caption(results: Sequence[PointResult]) -> str:
    origins = [
        f"{result.settings['model']}, {result.facts['timing']} on {result.facts['device']}"
        for result in results
    ]
    return clip("; ".join(dict.fromkeys(origins)), MOST_IN_CAPTION)


def save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=DPI)
    write_atomically(path, image.getvalue())
