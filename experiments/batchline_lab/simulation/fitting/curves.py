"""Fits the built-in profiles to published operator timings and to a sweep of block sizes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from scipy.optimize import least_squares

from batchline_lab.simulation import operators
from batchline_lab.simulation.cost_model import FLASH_BLOCK
from batchline_lab.simulation.fitting.operator_timings import (
    GemmTiming,
    GpuTimings,
    Timing,
    aic_timings,
    rtx4090_timings,
)
from batchline_lab.simulation.fitting.own_gpu import DataSheet
from batchline_lab.simulation.hardware import Hardware, Paging
from batchline_lab.simulation.operators import Roofline, Work
from batchline_lab.simulation.public_data.operator_tables import VLLM_VERSIONS
from batchline_lab.simulation.public_data.sources import read_records

ROW_TILES = (1, 16, 32, 64, 128)
# The rates are from NVIDIA's data sheets. The H200's and B200's usable memory is the same share of
# the nominal size as the H100's.
DATA_SHEETS = {
    "h100": DataSheet(85_029_158_912, {"bf16": 989e12, "fp8": 1979e12}, 3.35e12, 450e9),
    "h200": DataSheet(149_863_892_582, {"bf16": 989e12, "fp8": 1979e12}, 4.8e12, 450e9),
    "b200": DataSheet(191_315_607_552, {"bf16": 2250e12, "fp8": 4500e12}, 7.7e12, 900e9),
    "a100": DataSheet(85_097_971_712, {"bf16": 312e12}, 2.039e12, 300e9),
    "rtx4090": DataSheet(25_250_627_584, {"bf16": 165.2e12}, 1.008e12),
}
BLOCK_SIZE_TABLE = "gpu/argonne_a100_block_size_sweep.csv"
# Its four models have 32 layers and 32 query heads of 128. Only Llama 2 shares no KV head.
LAYERS = 32
HEADS = 32
HEAD_DIM = 128


class Fit(NamedTuple):
    curve: Roofline
    median_error: float  # relative


def fit(timings: Sequence[Timing]) -> Fit:
    """Fit a curve by its relative error, with outliers damped."""
    amounts = np.array([work for work, _ in timings], float).T  # [a Work's fields, timings]
    seconds = np.array([taken for _, taken in timings])
    # The solver sees each of a Roofline's fields as a multiple of its scale, so all are near 1.
    # No term can cost more per unit than the cheapest timings imply.
    per_unit = [seconds[field > 0] / field[field > 0] for field in amounts]
    ceilings = [np.quantile(costs, 0.02) if costs.size else 0.0 for costs in per_unit]
    scale = np.array([seconds.min(), *ceilings, 1.0])

    def log_errors(multiples: np.ndarray) -> np.ndarray:
        predicted = Roofline._make(multiples * scale).time(Work._make(amounts))
        return np.asarray(np.log(predicted / seconds))

    solution = least_squares(
        log_errors,
        x0=[0.5, 0.9, 0.9, 0.1, 0.1, 2],
        bounds=([0, 0, 0, 0, 0, 1], [3, 3, 3, 3, 3, 8]),
        loss="soft_l1",
        f_scale=0.1,
    )
    multiples = np.where(solution.x < 1e-6, 0.0, solution.x)
    curve = Roofline._make((multiples * scale).tolist())
    if not any(work.flops for work, _ in timings):  # nothing overlaps with the memory time
        curve = curve._replace(sharpness=1.0)
    errors = np.abs(np.expm1(solution.fun))
    return Fit(curve, median_error=float(np.median(errors)))


def _with_work(gemms: Sequence[GemmTiming], weight_bytes: int, row_tile: int) -> list[Timing]:
    return [
        Timing(operators.gemm(rows, matrix, weight_bytes, row_tile), seconds)
        for rows, matrix, seconds in gemms
    ]


def _block_scaled(per_tensor: Roofline, timings: Sequence[Timing]) -> Roofline:
    """Return the per-tensor curve, with its arithmetic slowed by what block scales add.

    That table was timed outside a CUDA graph, so launching hides all but its longest calls.
    """
    launch_s = np.median([seconds for _, seconds in timings])
    longest = [timing for timing in timings if timing.seconds > 2 * launch_s]
    slowdown = float(np.median([seconds / per_tensor.time(work) for work, seconds in longest]))
    return per_tensor._replace(
        per_flop=per_tensor.per_flop * slowdown,
        per_item=per_tensor.per_item * slowdown,
    )


def _fit_gpu(gpu: str, source: str, published: GpuTimings, small_kernel_s: float) -> Hardware:
    bf16 = {tile: _with_work(published.gemms["bfloat16"], 2, tile) for tile in ROW_TILES}
    row_tile = min(ROW_TILES, key=lambda tile: fit(bf16[tile]).median_error)
    by_operator = {"gemm": bf16[row_tile]}
    if gemms := published.gemms.get("fp8"):
        by_operator["gemm_fp8"] = _with_work(gemms, weight_bytes=1, row_tile=row_tile)
    by_operator |= published.others

    curves = {}
    for name, timings in by_operator.items():
        curves[name], error = fit(timings)
        print(f"{gpu:8} {name:22} {len(timings):5} timings, median error {error:.1%}")
    if gemms := published.gemms.get("fp8_block"):
        timings = _with_work(gemms, weight_bytes=1, row_tile=row_tile)
        curves["gemm_fp8_block"] = _block_scaled(curves["gemm_fp8"], timings)
    if "elementwise" not in curves:  # they stream their bytes as fast as a GEMM does its weights
        curves["elementwise"] = Roofline(fixed=small_kernel_s, per_byte=curves["gemm"].per_byte)
    return DATA_SHEETS[gpu].profile(gpu, source, "operator timings", curves, row_tile)


def fit_gpus(data: Path) -> Iterator[Hardware]:
    """Yield each built-in profile, fitted to the public data."""
    source = "vLLM 0.19's kernels on an RTX 4090, as timed by casys-kaist/LLMServingSim (MIT)"
    rtx4090 = _fit_gpu("rtx4090", source, rtx4090_timings(data), small_kernel_s=0.0)
    yield rtx4090
    # The other tables have no norms or activations, so the fixed cost of one is the RTX 4090's.
    small_kernel_s = rtx4090.operators["elementwise"].fixed
    for gpu, version in VLLM_VERSIONS.items():
        source = (
            f"vLLM {version}'s kernels on one {gpu.upper()}, "
            "as timed by ai-dynamo/aiconfigurator (Apache-2.0)"
        )
        fitted = _fit_gpu(gpu, source, aic_timings(data, gpu), small_kernel_s)
        paging = fit_paging(data) if gpu == "a100" else None  # no other's block sizes were swept
        yield fitted.model_copy(update={"paging": paging})


class SweptRun(BaseModel):
    """A row of LLM-Inference-Bench's sweep of block sizes times vLLM on A100s."""

    model: str = Field(alias="Model")
    gpus: int = Field(alias="Num of Hardware")
    length: int = Field(alias="Input Output Length")
    batch: int = Field(alias="Batch Size")
    block_size: int = Field(alias="KV Cache Block_size")
    seconds: float = Field(alias="Latency")

    def amounts(self) -> Paging:
        """Return what each coefficient multiplies, over the whole run."""
        keys = self.batch * self.length * 1.5 * self.length
        kv_heads = HEADS if "Llama-2" in self.model else 8
        reread_bytes = LAYERS * keys * 2 * (HEADS - kv_heads) * HEAD_DIM * 2 / self.gpus
        return Paging(
            per_block=keys / self.block_size,
            per_reread_byte=reread_bytes if self.block_size % FLASH_BLOCK else 0.0,
        )


class Change(NamedTuple):
    """A change is against the same run with blocks of 16, as a share of that run's time."""

    amounts: np.ndarray
    measured: float

    def predicted(self, paging: Paging) -> float:
        return float(self.amounts @ paging)


def read_changes(data: Path) -> list[Change]:
    runs = read_records(data / BLOCK_SIZE_TABLE, SweptRun)
    usual = {(run.model, run.batch): run for run in runs if run.block_size == FLASH_BLOCK}
    changes = []
    for run in runs:
        base = usual[run.model, run.batch]
        if run is not base:
            amounts = np.subtract(run.amounts(), base.amounts()) / base.seconds
            changes.append(Change(amounts, measured=run.seconds / base.seconds - 1))
    return changes


def fit_paging(data: Path) -> Paging:
    changes = read_changes(data)
    scale = np.array([1e-7, 1e-13])

    def errors(multiples: np.ndarray) -> list[float]:
        paging = Paging._make(multiples * scale)
        return [change.predicted(paging) - change.measured for change in changes]

    solution = least_squares(errors, x0=[1, 1], bounds=(0, np.inf), loss="soft_l1", f_scale=0.01)
    return Paging._make((solution.x * scale).tolist())
