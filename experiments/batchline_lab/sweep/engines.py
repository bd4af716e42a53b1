"""The two ways to get an engine, real and simulated. The sweep builds engines nowhere else."""

import gc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from batchline.clock import WallClock
from batchline.engine import Engine
from batchline.scheduling import make_scheduler
from batchline.spec.model import ModelSpec
from batchline_lab.measure.metrics import Metrics
from batchline_lab.results.provenance import processor_name
from batchline_lab.results.record import Facts
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import SimulatedExecutor, simulated_engine
from batchline_lab.simulation.hardware import load_hardware, load_overhead
from batchline_lab.simulation.speculation import Speculation
from batchline_lab.sweep.settings import Settings


class EngineSource(NamedTuple):
    fresh_engine: Callable[[], Engine]  # with an empty queue and a cold cache
    facts: Facts
    note: str
    close: Callable[[], None] = lambda: None
    turnaround_s: float = 0.0  # of a simulated engine's clients, who reach it over a network


def read_costs(settings: Settings, spec: ModelSpec, whole: bool = False) -> CostModel:
    """`whole` puts it on one GPU, as a draft model is."""
    hardware = load_hardware(settings.hardware.path)
    return CostModel(
        spec=spec,
        hardware=hardware,
        overhead=load_overhead(settings.engine_profile, hardware),
        tensor_parallel=1 if whole else settings.engine.tensor_parallel,
        weight_dtype=settings.weight_dtype,
        kv_dtype=settings.engine.kv_dtype,
        block_size=settings.engine.block_size,
    )


def simulated_source(settings: Settings, costs: CostModel, draft: ModelSpec | None) -> EngineSource:
    speculation = None
    if settings.engine.guess_room and settings.acceptance_rate is not None:
        draft_costs = read_costs(settings, draft, whole=True) if draft else None
        speculation = Speculation(settings.acceptance_rate, draft_costs)
    overlap = settings.engine.overlaps(costs.hardware.overlaps)
    mode = "Steps overlap." if overlap else "Steps do not overlap."
    return EngineSource(
        fresh_engine=partial(simulated_engine, settings.engine, costs, speculation),
        facts=Facts(timing="simulated", backend=None, device=costs.hardware.name),
        note=f"Simulated, not measured. The profile describes {costs.hardware.source}. {mode}",
        turnaround_s=costs.overhead.turnaround,
    )


def real_source(settings: Settings) -> EngineSource:
    """Loads the weights and warms up."""
    # Imported here, because it loads torch and a simulation never does.
    from batchline.runtime.drafts import open_drafter, warm_up
    from batchline.runtime.ranks.leader import open_executor

    gc.collect()  # the last point's weights
    config = settings.engine
    executor = open_executor(settings.model.path, config)
    try:
        drafter = open_drafter(executor)
        warm_up(executor, drafter)
    except BaseException:
        executor.close()
        raise
    backend = executor.backend
    overlap = config.overlaps(backend.on_gpu)

    def fresh_engine() -> Engine:
        scheduler = make_scheduler(
            config, executor.num_blocks, executor.max_model_len, windows=executor.layout.windows
        )
        return Engine(scheduler, executor, WallClock(), executor.label, overlap, drafter)

    if backend.gpu_stand_in:
        timing = f"not a timing ({backend.gpu_stand_in})"
    elif config.measure_activations and not backend.on_gpu:
        timing = "not a timing (profiler)"
    else:
        timing = "measured"
    device = backend.device_name if backend.on_gpu else processor_name()
    return EngineSource(
        fresh_engine=fresh_engine,
        facts=Facts(timing=timing, backend=backend.name, device=device),
        note=f"Ran with {backend.describe()}{', overlapping steps' if overlap else ''}.",
        close=executor.close,
    )


def add_engine_metrics(metrics: Metrics, engine: Engine) -> None:
    """Those that a run's records do not hold."""
    metrics["pool_blocks"] = engine.scheduler.memory.num_blocks
    if isinstance(engine.executor, SimulatedExecutor):
        utilisation = engine.executor.utilisation(metrics["duration"])
        metrics["flop_utilisation"] = utilisation.flops
        metrics["bandwidth_utilisation"] = utilisation.bandwidth
