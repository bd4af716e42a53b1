"""Fits a hardware profile to this machine, from steps of our own engine."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import least_squares

from batchline.config import EngineConfig
from batchline.runtime.executor import ModelExecutor
from batchline.runtime.kv_cache import read_memory
from batchline.sampling_params import SamplingParams
from batchline.scheduling.plan import Plan, Span
from batchline.scheduling.request import Request
from batchline.simulation.cost_model import CostModel
from batchline.simulation.hardware import Hardware, Overhead
from batchline.simulation.operators import Roofline
from batchline_lab.results.provenance import processor_name
from helpers.end_to_end import ENGINES
from helpers.microbench import measure_ceilings

# Each step is some (tokens cached, tokens computed) spans.
STEPS = [[(context, 1)] * rows for rows in (1, 2, 4, 6, 9, 12, 18, 24, 32) for context in (32, 400)]
STEPS += [[(0, length)] for length in (16, 48, 96, 200, 400)] + [
    [(1500, 96)],
    [(200, 1)] * 7 + [(100, 50)],
]
ROW_TILES = (
    1,
    3,
    6,
    64,
)  # our CPU matmul takes three or six rows at a time, and a GPU's takes more


def _plan(spans: Sequence[tuple[int, int]], block_size: int) -> Plan:
    built, next_block = [], 0
    for start, length in spans:
        blocks = tuple(
            range(next_block, next_block := next_block + -(-(start + length) // block_size))
        )
        built.append(
            Span(
                Request(0, [1] * (start + length), SamplingParams(temperature=0)),
                start,
                length,
                blocks,
                True,
            )
        )
    return Plan(tuple(built))


class Calibration:
    """Timed in rounds, so that a caller can spread them over a period in which the machine's speed drifts."""

    def __init__(self, model: str, random_weights: bool = False) -> None:
        config = EngineConfig(max_num_seqs=32, num_blocks=1024, random_weights=random_weights)
        self.model, self.executor = model, ModelExecutor(model, config)
        for (
            layer
        ) in self.executor.decoder.cache:  # these steps read blocks that no step has written
            layer.k.normal_()
            layer.v.normal_()
        self.executor.warm_up()
        self.plans = [_plan(spans, config.block_size) for spans in STEPS]
        self.seconds: list[list[float]] = [[] for _ in self.plans]

    def time_round(self) -> None:
        for plan, seconds in zip(self.plans, self.seconds, strict=True):
            start = time.perf_counter()
            self.executor.run(plan)
            seconds.append(time.perf_counter() - start)

    def fit(self) -> Hardware:
        backend, shape = self.executor.backend, self.executor.shape
        ceilings, on_gpu = (
            measure_ceilings(backend.device, backend.dtype),
            backend.device.type == "cuda",
        )
        per_byte, per_flop = 1 / ceilings.read_bytes_per_s, 1 / ceilings.flops_per_s
        name = torch.cuda.get_device_name() if on_gpu else processor_name()
        source = f"Batchline's own {backend.name} backend running {self.model} on {name}"
        limits = (
            read_memory(backend.device).total,
            {"bf16": ceilings.flops_per_s},
            ceilings.read_bytes_per_s,
        )
        base = Hardware(name, source, *limits, backend.dtype.itemsize, 1, {}, {})
        measured = np.array([statistics.fmean(seconds) for seconds in self.seconds])

        def profile(x: np.ndarray, row_tile: int) -> Hardware:
            curves = {
                "gemm": Roofline(
                    per_byte=x[0] * per_byte, per_flop=x[1] * per_flop, sharpness=1 + x[2]
                ),
                "prefill_attention": Roofline(per_flop=x[3] * per_flop),
                "decode_attention": Roofline(per_byte=x[4] * per_byte),
                "elementwise": Roofline(),  # whole steps cannot tell it from the matmuls
            }
            overheads = dict.fromkeys(ENGINES, Overhead(x[5] * 1e-3, x[6] * 1e-4))
            return replace(base, gemm_row_tile=row_tile, operators=curves, overheads=overheads)

        def log_errors(x: np.ndarray, row_tile: int) -> np.ndarray:
            costs = CostModel(shape, hardware := profile(x, row_tile), hardware.overheads["vllm"])
            return np.asarray(
                np.log([costs.step(plan.spans).seconds for plan in self.plans] / measured)
            )

        bounds = (0, [np.inf, np.inf, 7] + [np.inf] * 4)
        fits = {
            tile: least_squares(log_errors, np.ones(7), bounds=bounds, args=(tile,))
            for tile in ROW_TILES
        }
        best = min(fits, key=lambda tile: fits[tile].cost)
        return profile(fits[best].x, best)
