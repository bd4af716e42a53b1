"""The colours, labels and titles that the figures share."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from batchline_lab.results.files import write_atomically
from batchline_lab.results.point_result import PointResult

POLICY_COLOURS = {"continuous": "#0072B2", "dynamic": "#E69F00", "static": "#D55E00"}
OTHER_COLOUR = "#009E73"
LABELS = {
    "output_throughput": "Output tokens/s",
    "capacity_rps": "Capacity (requests/s)",
    "p99_ttft_ms": "P99 TTFT (ms)",
    "p99_itl_ms": "P99 ITL (ms)",
    "p99_e2el_ms": "P99 end-to-end latency (ms)",
}


def colour_of(result: PointResult) -> str:
    return POLICY_COLOURS.get(str(result.settings["policy"]), OTHER_COLOUR)


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib would read it as mathematics


def caption(results: Sequence[PointResult]) -> str:
    origins = [
        f"{result.settings['model']}, {result.facts['timing']} on {result.facts['device']}"
        for result in results
    ]
    return "; ".join(dict.fromkeys(origins))


def save(figure: Figure, path: Path, title: str) -> None:
    figure.suptitle(literal(title), fontsize=10)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120, bbox_inches="tight")
    write_atomically(path, image.getvalue())
