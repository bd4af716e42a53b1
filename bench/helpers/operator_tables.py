"""Fits hardware profiles to the published tables of operator timings that docs/data.md lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from batchline.simulation import operators
from batchline.simulation.hardware import Hardware, Overhead
from batchline.simulation.operators import Roofline, Work
from helpers.operator_timings import (
    AIC_VERSIONS,
    CardTimings,
    GemmTiming,
    Timing,
    aic_timings,
    rtx4090_timings,
)


class DataSheet(NamedTuple):
    memory_bytes: int  # usable, so a little under the nominal size
    peak_flops: dict[str, float]  # dense, on tensor cores
    peak_bandwidth: float


class Fit(NamedTuple):
    curve: Roofline
    median_error: float  # relative


ROW_TILES = (1, 16, 32, 64, 128)
# The rates are from NVIDIA's data sheets.
CARDS = {
    "h100": DataSheet(85_029_158_912, {"bf16": 989e12, "fp8": 1979e12}, 3.35e12),
    "a100": DataSheet(85_097_971_712, {"bf16": 312e12}, 2.039e12),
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


def _fit_card(
    card: str, source: str, published: CardTimings, borrowed: dict[str, Roofline]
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
    sheet = CARDS[card]
    return Hardware(
        name=card,
        source=source,
        memory_bytes=sheet.memory_bytes,
        peak_flops=sheet.peak_flops,
        peak_bandwidth=sheet.peak_bandwidth,
        element_bytes=2,
        gemm_row_tile=row_tile,
        operators=curves | borrowed,
        overheads={},
    )


def _fit_rtx4090(data: Path) -> Hardware:
    source = "vLLM 0.19's kernels on an RTX 4090, as timed by casys-kaist/LLMServingSim (MIT)"
    fitted = _fit_card("rtx4090", source, rtx4090_timings(data), borrowed={})
    # That vLLM plans the next step while the GPU runs this one, so none of its overhead shows.
    return fitted.model_copy(update={"overheads": {"vllm": Overhead()}})


def _fit_aic_card(data: Path, card: str, rtx4090: Hardware) -> Hardware:
    source = (
        f"vLLM {AIC_VERSIONS[card]}'s kernels on an {card.upper()}, "
        "as timed by ai-dynamo/aiconfigurator (Apache-2.0)"
    )
    # Those tables have no norms or activations: borrow the RTX 4090's, scaled by bandwidth.
    elementwise = rtx4090.operators["elementwise"]
    per_byte = elementwise.per_byte * rtx4090.peak_bandwidth / CARDS[card].peak_bandwidth
    borrowed = {"elementwise": elementwise._replace(per_byte=per_byte)}
    return _fit_card(card, source, aic_timings(data, card), borrowed)


def fit_cards(data: Path) -> list[Hardware]:
    rtx4090 = _fit_rtx4090(data)
    others = [_fit_aic_card(data, card, rtx4090) for card in AIC_VERSIONS]
    return [rtx4090, *others]
