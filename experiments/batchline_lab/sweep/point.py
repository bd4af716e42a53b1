"""A sweep point: its settings, and what they name."""

from pathlib import Path
from typing import NamedTuple

from batchline.scheduling.loading import policy_of
from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline.speculation.draft_model import require_same_vocabulary
from batchline_lab.measure.probes import LONG_PROBE
from batchline_lab.results.tracking import require_login
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.sweep.engines import read_costs
from batchline_lab.sweep.settings import Settings
from batchline_lab.sweep.steady_trace import TraceQuery, read_steady_trace
from batchline_lab.workloads.traces import Trace


class Point(NamedTuple):
    settings: Settings
    trace: Trace | None
    spec: ModelSpec
    costs: CostModel | None  # for a simulated point
    draft_spec: ModelSpec | None = None


def read_point(settings: Settings, launch_folder: Path) -> Point:
    """Loads no weights, so a bad setting is refused, and a finished point skipped, cheaply."""
    if settings.wandb.mode == "online":
        require_login()
    policy_of(settings.engine)
    workload = settings.workload
    trace = None
    if workload.path:
        rows = workload.num_requests
        if settings.capacity.search:
            rows = max(rows or 0, LONG_PROBE)
        query = TraceQuery(
            path=Path(workload.path).expanduser(),
            num_requests=rows,
            time_unit=workload.time_unit,
            skip=workload.skip,
            columns=workload.columns,
            hash_tokens=workload.hash_tokens,
            date_order=workload.date_order,
            decimal=workload.decimal,
        )
        trace = read_steady_trace(query, launch_folder)
    needs_no_weights = settings.simulated or settings.engine.random_weights
    spec = load_spec(settings.model.path, prefer_built_in=needs_no_weights)
    draft_spec = None
    if draft_model := settings.engine.drafting_model:
        draft_spec = load_spec(draft_model, prefer_built_in=needs_no_weights)
        require_same_vocabulary(spec, draft_spec)
    return Point(
        settings=settings,
        trace=trace,
        spec=spec,
        costs=read_costs(settings, spec) if settings.simulated else None,
        draft_spec=draft_spec,
    )
