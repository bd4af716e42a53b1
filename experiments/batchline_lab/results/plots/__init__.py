"""A sweep's figures. They use no pyplot, so they need no display and keep no state."""

from batchline_lab.results.plots.heat_maps import plot_heat_maps
from batchline_lab.results.plots.style import POLICY_COLOURS, Plot, save
from batchline_lab.results.plots.throughput_latency import plot_throughput_latency
from batchline_lab.results.plots.timeline import draw_timeline, plot_timeline

__all__ = [
    "POLICY_COLOURS",
    "Plot",
    "draw_timeline",
    "plot_heat_maps",
    "plot_throughput_latency",
    "plot_timeline",
    "save",
]
