"""A sweep point: its settings, and what they name."""

from typing import NamedTuple

from batchline.simulation.cost_model import CostModel
from batchline.spec.shape import ModelShape
from batchline_lab.results.tracking import resolve_mode
from batchline_lab.sweep.engines import check_policy, read_costs, read_shape
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.traces import Trace, read_trace


class Point(NamedTuple):
    settings: Settings
    trace: Trace | None
    shape: ModelShape
    costs: CostModel | None  # for a simulated point


def read_point(settings: Settings) -> Point:
    """Loads no weights, so a bad setting is refused, and a finished point skipped, cheaply."""
    resolve_mode(settings.wandb.mode)  # refuses `online` without a key
    check_policy(settings)
    workload = settings.workload
    trace = None
    if workload.path:
        trace = read_trace(workload.path, workload.num_requests, workload.time_unit)
    shape = read_shape(settings)
    costs = read_costs(settings, shape) if settings.simulated else None
    return Point(settings, trace, shape, costs)
