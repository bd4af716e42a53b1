"""Makes a profile for a GPU from its data sheet, and from the GPU suite's output if there is any.

The GPU is taken to reach the same shares of its peaks as those whose operators were timed.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, Field, PositiveInt

from batchline.checks import SettingError
from batchline_lab.simulation.hardware import PROFILE_FORMAT_VERSION, Basis, Hardware, read_json
from batchline_lab.simulation.operators import Coefficient, Roofline, Work

REFERENCE_GPUS = ("h100", "h200", "b200")  # those with a curve for every kind of operator
ROW_TILE = 64  # of their tensor cores
FP8_ARITHMETIC = ("gemm_fp8", "gemm_fp8_block", "experts_fp8")
OPERATOR_OF_KERNEL = {
    "ragged_prefill": "prefill_attention",
    "chunked_prefill": "prefill_attention",
    "paged_decode": "decode_attention",
}
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Row = TypeVar("Row")


class DataSheet(NamedTuple):
    memory_bytes: int  # usable, so a little under the nominal size
    peak_flops: dict[str, float]  # dense, on tensor cores
    peak_bandwidth: float
    link_bandwidth: float | None = None  # one way

    def profile(
        self, name: str, source: str, basis: Basis, curves: dict[str, Roofline], row_tile: int
    ) -> Hardware:
        """Return the profile of a GPU with this sheet and these curves, in 16-bit elements."""
        return Hardware(
            format_version=PROFILE_FORMAT_VERSION,
            name=name,
            source=source,
            element_bytes=2,
            gemm_row_tile=row_tile,
            operators=curves,
            overheads={},
            basis=basis,
            **self._asdict(),
        )


def profile_from_sheet(name: str, sheet: DataSheet, references: Sequence[Hardware]) -> Hardware:
    curves = {}
    for operator in references[0].operators:
        is_on_all = all(operator in gpu.operators for gpu in references)
        if is_on_all and _has_the_parts_for(operator, sheet):
            scaled = [_scaled(operator, gpu, sheet) for gpu in references]
            curves[operator] = Roofline._make(map(fmean, zip(*scaled, strict=True)))
    names = ", ".join(gpu.name.upper() for gpu in references)
    source = f"vLLM's kernels on the {names}, scaled to the data sheet of {name}"
    return sheet.profile(name, source, "data sheet", curves, ROW_TILE)


def _has_the_parts_for(operator: str, sheet: DataSheet) -> bool:
    if operator.startswith("all_reduce"):
        return sheet.link_bandwidth is not None
    return operator not in FP8_ARITHMETIC or "fp8" in sheet.peak_flops


def _scaled(operator: str, gpu: Hardware, sheet: DataSheet) -> Roofline:
    """Scale a curve to the sheet. No sheet gives latencies, so `fixed` and `per_depth` stay."""
    curve = gpu.operators[operator]
    if operator.startswith("all_reduce"):
        assert gpu.link_bandwidth and sheet.link_bandwidth
        slower_links = gpu.link_bandwidth / sheet.link_bandwidth
        return curve._replace(
            per_byte=curve.per_byte * slower_links,
            per_item=curve.per_item * math.sqrt(slower_links),  # its items are a root of bytes
        )
    dtype = "fp8" if operator in FP8_ARITHMETIC else "bf16"
    slower_memory = gpu.peak_bandwidth / sheet.peak_bandwidth
    return curve._replace(
        per_byte=curve.per_byte * slower_memory,
        per_flop=curve.per_flop * gpu.peak_flops[dtype] / sheet.peak_flops[dtype],
        per_item=curve.per_item * slower_memory,
    )


class CeilingsRow(BaseModel):
    read_bytes_per_s: Positive
    flops_per_s: Positive
    memory_bytes: PositiveInt | None = None  # an earlier release's suite did not record it


class KernelRow(BaseModel):
    """A row times one kernel on one problem. A row that failed has no figures."""

    kernel: str
    contestant: str
    ms: Positive | None = None
    tflop_per_s: Coefficient = 0.0
    gb_per_s: Coefficient = 0.0


class StageFile(BaseModel, Generic[Row]):
    format_version: Literal[1]
    device: str
    is_timing: bool
    rows: Annotated[list[Row], Field(min_length=1)]


class Suite(NamedTuple):
    device: str
    is_timing: bool
    ceilings: CeilingsRow
    kernels: list[KernelRow]

    def sheet_figures(self, references: list[Hardware]) -> tuple[float, float]:
        """Return the data sheet's bandwidth and bf16 FLOP/s for a GPU with these ceilings."""
        gemms = [(gpu.operators["gemm"], gpu) for gpu in references]
        read_share = fmean(1 / (gemm.per_byte * gpu.peak_bandwidth) for gemm, gpu in gemms)
        flop_share = fmean(1 / (gemm.per_flop * gpu.peak_flops["bf16"]) for gemm, gpu in gemms)
        return self.ceilings.read_bytes_per_s / read_share, self.ceilings.flops_per_s / flop_share


def read_suite(folder: Path) -> Suite:
    ceilings = _read(folder / "ceilings.json", StageFile[CeilingsRow])
    timings = folder / "microbenchmarks.json"
    kernels = _read(timings, StageFile[KernelRow]).rows if timings.exists() else []
    return Suite(ceilings.device, ceilings.is_timing, ceilings.rows[0], kernels)


def with_suite_timings(scaled: Hardware, suite: Suite) -> Hardware:
    """Return the profile with each attention curve stretched to meet our kernels' times."""
    curves = dict(scaled.operators)
    timed = []
    for operator in dict.fromkeys(OPERATOR_OF_KERNEL.values()):
        if ratios := _measured_over_curve(suite, operator, curves[operator]):
            timed.append(operator.removesuffix("_attention"))
            for name in (operator, f"{operator}_fp8"):
                curves[name] = _stretched(curves[name], median(ratios))
    source = f"vLLM's kernels, scaled to the ceilings measured on {suite.device}"
    if timed:
        source += f", with Batchline's {' and '.join(timed)} attention as timed there"
    if not suite.is_timing:
        source += ". That was a rehearsal, so no figure of this profile means anything"
    basis = "gpu suite" if suite.is_timing else None
    return scaled.model_copy(update={"operators": curves, "source": source, "basis": basis})


def _measured_over_curve(suite: Suite, operator: str, curve: Roofline) -> list[float]:
    ratios = []
    for row in suite.kernels:
        is_ours = row.contestant == "batchline" and OPERATOR_OF_KERNEL.get(row.kernel) == operator
        if is_ours and row.ms is not None:
            seconds = row.ms / 1000
            work = Work(bytes=row.gb_per_s * 1e9 * seconds, flops=row.tflop_per_s * 1e12 * seconds)
            ratios.append(seconds / curve.time(work))
    return ratios


def _stretched(curve: Roofline, factor: float) -> Roofline:
    """Stretch a curve. The rows give only bytes and FLOPs, so those terms take all the time."""
    return Roofline(
        fixed=curve.fixed * factor,
        per_byte=curve.per_byte * factor,
        per_flop=curve.per_flop * factor,
        sharpness=curve.sharpness,
    )


def _read(path: Path, kind: type[StageFile[Row]]) -> StageFile[Row]:
    try:
        return read_json(path, kind, max_mib=16)
    except ValueError as error:
        raise SettingError(f"{path} is not as bench/gpu_suite.py writes it: {error}") from None
