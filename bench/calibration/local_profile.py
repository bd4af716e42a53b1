"""Fits a hardware profile to this machine from steps of our own engine, and checks the result."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from batchline.config import EngineConfig
from batchline.engine import Engine, WallClock
from batchline.runtime.device import read_memory
from batchline.runtime.executor import ModelExecutor
from batchline.scheduling import make_scheduler
from batchline.scheduling.plan import Plan, Span, synthetic_span
from batchline_lab.results.provenance import processor_name
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.fitting.own_gpu import DataSheet
from batchline_lab.simulation.hardware import (
    ENGINES,
    REQUIRED_OPERATORS,
    Hardware,
    Overhead,
)
from batchline_lab.simulation.operators import Roofline
from batchline_lab.simulation.validation.replays import seconds_to_serve
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from harness.timing import measure_ceilings

# Each step is some spans: (tokens cached, tokens computed).
STEPS = [
    *([(cached, 1)] * rows for rows in (1, 2, 4, 6, 9, 12, 18, 24, 32) for cached in (32, 400)),
    *([(0, length)] for length in (16, 48, 96, 200, 400)),
    [(1500, 96)],
    [(200, 1)] * 7 + [(100, 50)],
]
ROW_TILES = (1, 3, 6, 64)  # our CPU matmul takes three or six rows at a time, and a GPU's more
CHECK_BLOCKS = 256
CHECK_ROUNDS = 8


class Unknowns(NamedTuple):
    """The unknowns are scaled to be near 1: costs are multiples of what the ceilings allow."""

    gemm_per_byte: float
    gemm_per_flop: float
    gemm_extra_sharpness: float
    prefill_per_flop: float
    decode_per_byte: float
    ms_per_step: float
    tenths_of_ms_per_sequence: float


UPPER_BOUNDS = Unknowns._make([np.inf] * 7)._replace(gemm_extra_sharpness=7)


class Calibration:
    """Times steps in rounds, which a caller can spread over a period of the machine's drift."""

    def __init__(self, model: str, random_weights: bool = False) -> None:
        config = EngineConfig(max_num_seqs=32, num_blocks=1024, random_weights=random_weights)
        self.model = model
        self.executor = ModelExecutor(model, config)
        for attention in self.executor.model.layers:  # these steps read unwritten blocks
            for tensor in attention.cache:
                if tensor is not None:
                    tensor.normal_()
        self.executor.warm_up()
        self.plans = [_plan(spans, config.block_size) for spans in STEPS]
        self.seconds: list[list[float]] = [[] for _ in self.plans]

    def time_round(self) -> None:
        for plan, seconds in zip(self.plans, self.seconds, strict=True):
            start = time.perf_counter()
            self.executor.submit(plan).result()
            seconds.append(time.perf_counter() - start)

    def fit(self) -> Hardware:
        machine = self._describe_machine()
        measured = np.array([statistics.fmean(seconds) for seconds in self.seconds])

        def log_errors(unknowns: np.ndarray, row_tile: int) -> np.ndarray:
            hardware = _with_costs(machine, Unknowns._make(unknowns.tolist()), row_tile)
            costs = CostModel(self.executor.spec, hardware, hardware.overheads["vllm"])
            predicted = [costs.step(plan.spans).seconds for plan in self.plans]
            return np.asarray(np.log(predicted / measured))

        fits = {
            tile: least_squares(log_errors, np.ones(7), bounds=(0, UPPER_BOUNDS), args=(tile,))
            for tile in ROW_TILES
        }
        best = min(fits, key=lambda tile: fits[tile].cost)
        return _with_costs(machine, Unknowns._make(fits[best].x.tolist()), best)

    def _describe_machine(self) -> Hardware:
        """Return a profile of this machine in which nothing costs anything yet."""
        backend = self.executor.backend
        ceilings = measure_ceilings(backend.device, backend.dtype)
        name = torch.cuda.get_device_name() if backend.on_gpu else processor_name()
        source = f"Batchline's own {backend.name} backend running {self.model} on {name}"
        memory_bytes = read_memory(backend.device).total
        sheet = DataSheet(memory_bytes, {"bf16": ceilings.flops_per_s}, ceilings.read_bytes_per_s)
        curves = dict.fromkeys(REQUIRED_OPERATORS, Roofline())
        machine = sheet.profile(name, source, "engine steps", curves, row_tile=1)
        return machine.model_copy(update={"element_bytes": backend.dtype.itemsize})


def real_over_predicted(model: str, schedules: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Calibrate, and return a workload's real over its simulated time under each schedule."""
    calibration = Calibration(model)
    spec = calibration.executor.spec
    workload = WorkloadSettings(name="heavy_tail", num_requests=16, input_len=64, output_len=16)
    items = build_workload(settings=workload, seed=0, vocab=spec.vocab)
    configs = {key: EngineConfig(num_blocks=CHECK_BLOCKS, **own) for key, own in schedules.items()}

    real: dict[str, list[float]] = {key: [] for key in configs}
    # Interleaved, because a shared machine's speed drifts by the minute.
    for _ in range(CHECK_ROUNDS):
        for key, config in configs.items():
            calibration.time_round()
            scheduler = make_scheduler(config, CHECK_BLOCKS, max_model_len=spec.context)
            engine = Engine(scheduler, calibration.executor, WallClock())
            real[key].append(seconds_to_serve(engine, items, spec.vocab))

    profile = calibration.fit()
    costs = CostModel(spec, profile, profile.overheads["vllm"])
    ratios = {}
    for key, config in configs.items():
        predicted = seconds_to_serve(simulated_engine(config, costs), items, spec.vocab)
        ratios[key] = statistics.fmean(real[key]) / predicted
    return ratios


def _plan(shapes: Sequence[tuple[int, int]], block_size: int) -> Plan:
    spans: list[Span] = []
    first_block = 0
    for start, length in shapes:
        past_block = first_block + -(-(start + length) // block_size)
        blocks = tuple(range(first_block, past_block))
        spans.append(synthetic_span(start, length, blocks, number=len(spans)))
        first_block = past_block
    return Plan(tuple(spans))


def _with_costs(machine: Hardware, unknowns: Unknowns, row_tile: int) -> Hardware:
    per_byte = 1 / machine.peak_bandwidth
    per_flop = 1 / machine.peak_flops["bf16"]
    curves = {
        "gemm": Roofline(
            per_byte=unknowns.gemm_per_byte * per_byte,
            per_flop=unknowns.gemm_per_flop * per_flop,
            sharpness=1 + unknowns.gemm_extra_sharpness,
        ),
        "prefill_attention": Roofline(per_flop=unknowns.prefill_per_flop * per_flop),
        "decode_attention": Roofline(per_byte=unknowns.decode_per_byte * per_byte),
        "elementwise": Roofline(),  # whole steps cannot tell it from the matmuls
    }
    overhead = Overhead(
        per_step=unknowns.ms_per_step * 1e-3,
        per_sequence=unknowns.tenths_of_ms_per_sequence * 1e-4,
    )
    overheads = dict.fromkeys(ENGINES, overhead)
    return machine.model_copy(
        update={"gemm_row_tile": row_tile, "operators": curves, "overheads": overheads}
    )
