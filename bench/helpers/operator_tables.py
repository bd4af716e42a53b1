"""Fits hardware profiles to the published tables of operator timings that docs/data.md lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from batchline_lab.simulation import operators
from batchline_lab.simulation.hardware import PROFILE_FORMAT_VERSION, Hardware
from batchline_lab.simulation.operators import Roofline, Work
from helpers.block_size_sweep import fit_paging
from helpers.data_sheets import DataSheet
from helpers.operator_timings import (
    AIC_VERSIONS,
    CardTimings,
    GemmTiming,
    Timing,
    aic_timings,
    rtx4090_timings,
)


class Fit(NamedTuple):
    curve: Roofline
    median_error: float  # relative


ROW_TILES = (1, 16, 32, 64, 128)
# The rates are from NVIDIA's data sheets. The H200's and B200's usable memory is the same share of
# the nominal size as the H100's.
CARDS = {
    "h100": DataSheet(85_029_158_912, {"bf16": 989e12, "fp8": 1979e12}, 3.35e12, 450e9),
    "h200": DataSheet(149_863_892_582, {"bf16": 989e12, "fp8": 1979e12}, 4.8e12, 450e9),
    "b200": DataSheet(191_315_607_552, {"bf16": 2250e12, "fp8": 4500e12}, 7.7e12, 900e9),
    "a100": DataSheet(85_097_971_712, {"bf16": 312e12}, 2.039e12, 300e9),
    "rtx4090": DataSheet(25_250_627_584, {"bf16": 165.2e12}, 1.008e12),
}


def _cheapest_per_unit(amounts: np.ndarray, seconds: np.ndarray) -> float:
    """No term can cost more per unit than the cheapest timings imply."""
    present = amounts > 0
    if not present.any():
        return 0.0
    return float(np.quantile(seconds[present] / amounts[present], 0.02))


def fit(timings: Sequence[Timing]) -> Fit:
    """Minimises relative error, with outliers damped."""
    amounts = np.array([work for work, _ in timings], float).T  # [a Work's fields, timings]
    seconds = np.array([taken for _, taken in timings])
    # The solver sees each of a Roofline's fields as a multiple of its scale, so all are near 1.
    ceilings = [_cheapest_per_unit(field, seconds) for field in amounts]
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
    timings = []
    for gemm in gemms:
        work = operators.gemm(
            rows=gemm.rows,
            outputs=gemm.outputs,
            inputs=gemm.inputs,
            weight_bytes=weight_bytes,
            row_tile=row_tile,
        )
        timings.append(Timing(work, gemm.seconds))
    return timings


def _best_row_tile(gemms: Sequence[GemmTiming]) -> int:
    def error(row_tile: int) -> float:
        return fit(_with_work(gemms, weight_bytes=2, row_tile=row_tile)).median_error

    return min(ROW_TILES, key=error)


def _block_scaled(per_tensor: Roofline, timings: Sequence[Timing]) -> Roofline:
    """That table was timed outside a CUDA graph, so launching hides all but its longest calls.

    They tell what block scales add to the arithmetic. The rest is the per-tensor curve's.
    """
    launch_s = np.median([seconds for _, seconds in timings])
    longest = [timing for timing in timings if timing.seconds > 2 * launch_s]
    slowdown = float(np.median([seconds / per_tensor.time(work) for work, seconds in longest]))
    return per_tensor._replace(
        per_flop=per_tensor.per_flop * slowdown,
        per_item=per_tensor.per_item * slowdown,
    )


def _fit_card(
    card: str, source: str, published: CardTimings, small_kernel_s: float = 0.0
) -> Hardware:
    row_tile = _best_row_tile(published.gemms)
    by_operator = {"gemm": _with_work(published.gemms, weight_bytes=2, row_tile=row_tile)}
    if published.fp8_gemms:
        by_operator["gemm_fp8"] = _with_work(published.fp8_gemms, weight_bytes=1, row_tile=row_tile)
    by_operator |= published.others

    curves = {}
    for name, timings in by_operator.items():
        curves[name], error = fit(timings)
        print(f"{card:8} {name:22} {len(timings):5} timings, median error {error:.1%}")
    if published.fp8_block_gemms:
        timings = _with_work(published.fp8_block_gemms, weight_bytes=1, row_tile=row_tile)
        curves["gemm_fp8_block"] = _block_scaled(curves["gemm_fp8"], timings)
    if "elementwise" not in curves:  # they stream their bytes as fast as a GEMM does its weights
        curves["elementwise"] = Roofline(fixed=small_kernel_s, per_byte=curves["gemm"].per_byte)
    sheet = CARDS[card]
    return Hardware(
        format_version=PROFILE_FORMAT_VERSION,
        name=card,
        source=source,
        memory_bytes=sheet.memory_bytes,
        peak_flops=sheet.peak_flops,
        peak_bandwidth=sheet.peak_bandwidth,
        element_bytes=2,
        gemm_row_tile=row_tile,
        operators=curves,
        overheads={},
        basis="operator timings",
        link_bandwidth=sheet.link_bandwidth,
    )


def _fit_rtx4090(data: Path) -> Hardware:
    source = "vLLM 0.19's kernels on an RTX 4090, as timed by casys-kaist/LLMServingSim (MIT)"
    return _fit_card("rtx4090", source, rtx4090_timings(data))


def _fit_aic_card(data: Path, card: str, rtx4090: Hardware) -> Hardware:
    source = (
        f"vLLM {AIC_VERSIONS[card]}'s kernels on one {card.upper()}, "
        "as timed by ai-dynamo/aiconfigurator (Apache-2.0)"
    )
    # Those tables have no norms or activations, so the fixed cost of one is the RTX 4090's.
    small_kernel_s = rtx4090.operators["elementwise"].fixed
    fitted = _fit_card(card, source, aic_timings(data, card), small_kernel_s)
    if card == "a100":  # no other card's block sizes were swept
        return fitted.model_copy(update={"paging": fit_paging(data)})
    return fitted


def fit_cards(data: Path) -> list[Hardware]:
    rtx4090 = _fit_rtx4090(data)
    others = [_fit_aic_card(data, card, rtx4090) for card in AIC_VERSIONS]
    return [rtx4090, *others]
