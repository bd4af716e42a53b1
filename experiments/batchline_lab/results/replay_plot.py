"""Plots a real run's queue and KV pool beside those of its replay in the simulator."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes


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
    """The lines are labelled, for a legend where the caller wants one."""
    times = [sample.time_s for sample in series]

    def draw(panel: Axes, label: str, real: list[float], simulated: list[float]) -> None:
        panel.plot(times, real, "-", color="k", label="real")
        panel.plot(times, simulated, "--", color=simulated_colour, label="simulated")
        panel.set(xlabel="Time (s)", ylabel=label)

    draw(
        waiting,
        label="Requests waiting",
        real=[sample.real_waiting for sample in series],
        simulated=[sample.simulated_waiting for sample in series],
    )
    draw(
        pool,
        label="KV pool in use (%)",
        real=[sample.real_pool_percent for sample in series],
        simulated=[sample.simulated_pool_percent for sample in series],
    )
