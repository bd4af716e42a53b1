"""Which request held which slot, step by step."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from batchline_lab.measure.records import SLOT_STATES, Columns
from batchline_lab.results.plots.style import caption, colour_of, save
from batchline_lab.results.point_result import PointResult

DECODE = SLOT_STATES.index("decode")
PADDING = SLOT_STATES.index("padding")
MOST_NUMBERED_SLOTS = 32


def plot_timeline(slots: Columns, result: PointResult, path: Path) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    key = draw_timeline(figure.subplots(), slots, colour_of(result))
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False)
    settings = result.describe(("policy", "chunk_size", "max_num_seqs"))
    save(figure, path, f"Which request held which slot: {settings}\n{caption([result])}")


def draw_timeline(panel: Axes, slots: Columns, colour: str, numbered: bool = True) -> list[Patch]:
    """Neighbouring requests in a slot alternate in shade. Returns the key."""
    shade_of = {
        "prefill": (0.1, 0.1, 0.1),
        "decode": to_rgb(colour),
        "padding": (0.8, 0.8, 0.8),
        "stalled": (0.8, 0.47, 0.65),
    }
    shades = np.array([shade_of[state] for state in SLOT_STATES])
    paler_decode = 0.5 + shades[DECODE] / 2

    height = int(slots["slot"].max()) + 1
    width = int(slots["step"].max()) + 1
    image = np.ones((height, width, 3))
    for slot in range(height):
        held = {name: column[slots["slot"] == slot] for name, column in slots.items()}
        changes_hands = np.diff(held["request"], prepend=-1) != 0
        is_paler = (held["state"] == DECODE) & (changes_hands.cumsum() % 2 == 0)
        image[slot, held["step"]] = shades[held["state"]]
        image[slot, held["step"][is_paler]] = paler_decode
        if numbered and height <= MOST_NUMBERED_SLOTS:
            _number_requests(panel, slot, held, least_steps=width / 50)

    panel.imshow(image, aspect="auto", interpolation="nearest")
    panel.set(xlabel="Step", ylabel="Slot")
    panel.locator_params(axis="y", integer=True)
    states = [SLOT_STATES[index] for index in np.unique(slots["state"])]
    return [Patch(color=shade_of[state], label=state) for state in states]


def _number_requests(panel: Axes, slot: int, held: Columns, least_steps: float) -> None:
    for request in np.unique(held["request"]):
        steps = held["step"][(held["request"] == request) & (held["state"] != PADDING)]
        if len(steps) > least_steps:
            panel.text(
                x=np.median(steps),
                y=slot,
                s=str(request),
                ha="center",
                va="center",
                fontsize=7,
                color="white",
            )
