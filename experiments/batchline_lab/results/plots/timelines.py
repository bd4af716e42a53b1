"""Plots over time: which request held which slot, and a real run beside its simulated replay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from batchline_lab.measure.records import SLOT_STATES, Columns
from batchline_lab.results.plots.panels import DPI, Plot, caption, colour_of, wrapped
from batchline_lab.results.point_result import PointResult, clip

DECODE = SLOT_STATES.index("decode")
PADDING = SLOT_STATES.index("padding")
MAX_NUMBERED_SLOTS = 32
DIGITS_ACROSS = 130  # that fit side by side in the panel
MAX_IN_TITLE = 300


def plot_timeline(slots: Columns, result: PointResult, label: str) -> Plot:
    """Plot which request held which slot. `label` names the point's values on the grid's axes."""
    numbered_slots = min(int(slots["slot"].max()) + 1, MAX_NUMBERED_SLOTS)
    figure = Figure((10, max(3.6, 1.7 + 0.125 * numbered_slots)), dpi=DPI, layout="constrained")
    key = draw_timeline(figure.subplots(), slots, colour_of(result))
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False)
    unswept = [name for name in ("policy", "chunk_size", "max_num_seqs") if f"{name}=" not in label]
    settings = clip(f"{result.describe(unswept)} {label}".strip(), MAX_IN_TITLE)
    title = wrapped(f"Which request held which slot: {settings}", caption([result]))
    figure.suptitle(title, fontsize=10)
    return Plot(figure)


def draw_timeline(panel: Axes, slots: Columns, colour: str, numbered: bool = True) -> list[Patch]:
    """Draw the slots, with neighbouring requests in alternate shades, and return the key."""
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
        if numbered and height <= MAX_NUMBERED_SLOTS:
            _number_requests(panel, slot, held, steps_per_digit=width / DIGITS_ACROSS)

    panel.imshow(image, aspect="auto", interpolation="nearest")
    panel.set(xlabel="Step", ylabel="Slot")
    panel.locator_params(axis="y", integer=True)
    states = [SLOT_STATES[index] for index in np.unique(slots["state"])]
    return [Patch(color=shade_of[state], label=state) for state in states]


def _number_requests(panel: Axes, slot: int, held: Columns, steps_per_digit: float) -> None:
    """Write a request's number on each of its stays in the slot that is long enough to hold it."""
    working = held["state"] != PADDING
    steps = held["step"][working]
    requests = held["request"][working]
    starts_anew = (np.diff(requests, prepend=-1) != 0) | (np.diff(steps, prepend=-2) != 1)
    for stay in np.split(np.arange(len(steps)), np.flatnonzero(starts_anew))[1:]:
        number = str(requests[stay[0]])
        if len(stay) > (len(number) + 1) * steps_per_digit:
            panel.text(
                x=steps[stay].mean(),
                y=slot,
                s=number,
                ha="center",
                va="center",
                fontsize=7,
                color="white",
                in_layout=False,
            )


class ReplaySample(NamedTuple):
    time_s: float
    real_waiting: float
    simulated_waiting: float
    real_pool_percent: float
    simulated_pool_percent: float


def draw_replay(
    series: Sequence[ReplaySample],
    waiting: Axes,
    pool: Axes,
    simulated_colour: str,
) -> None:
    """Draw a real run's queue and KV pool beside the simulator's, with labels for a legend."""
    times, real_waiting, simulated_waiting, real_pool, simulated_pool = zip(*series, strict=True)
    for panel, label, real, simulated in (
        (waiting, "Requests waiting", real_waiting, simulated_waiting),
        (pool, "KV pool in use (%)", real_pool, simulated_pool),
    ):
        panel.plot(times, real, "-", color="k", label="real")
        panel.plot(times, simulated, "--", color=simulated_colour, label="simulated")
        panel.set(xlabel="Time (s)", ylabel=label)
