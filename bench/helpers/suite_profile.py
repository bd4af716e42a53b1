"""A profile from the GPU suite's output: its ceilings, and its timings of our attention kernels."""

import json
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from batchline.checks import SettingError
from batchline_lab.simulation.hardware import Hardware
from batchline_lab.simulation.operators import Coefficient, Roofline, Work

MOST_BYTES = 2**24
OPERATOR_OF_KERNEL = {
    "ragged_prefill": "prefill_attention",
    "chunked_prefill": "prefill_attention",
    "paged_decode": "decode_attention",
}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Row = TypeVar("Row")


class CeilingsRow(BaseModel):
    read_bytes_per_s: Positive
    flops_per_s: Positive
    memory_bytes: PositiveInt | None = None  # an earlier release's suite did not record it


class KernelRow(BaseModel):
    """One that failed has no figures."""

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

    def peak_bandwidth(self, references: list[Hardware]) -> float:
        """The data sheet's figure of a card that reads as fast as this one."""
        shares = [
            1 / (card.operators["gemm"].per_byte * card.peak_bandwidth) for card in references
        ]
        return self.ceilings.read_bytes_per_s / fmean(shares)

    def peak_flops(self, references: list[Hardware]) -> float:
        shares = [
            1 / (card.operators["gemm"].per_flop * card.peak_flops["bf16"]) for card in references
        ]
        return self.ceilings.flops_per_s / fmean(shares)


def read_suite(folder: Path) -> Suite:
    ceilings = _read(folder / "ceilings.json", StageFile[CeilingsRow])
    timings = folder / "microbenchmarks.json"
    kernels = _read(timings, StageFile[KernelRow]).rows if timings.exists() else []
    return Suite(ceilings.device, ceilings.is_timing, ceilings.rows[0], kernels)


def with_suite_timings(scaled: Hardware, suite: Suite) -> Hardware:
    """Each attention curve keeps its shape, and is stretched to meet our kernels' times."""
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
    """The rows give bytes and FLOPs alone, so those terms must account for all of the time."""
    return Roofline(
        fixed=curve.fixed * factor,
        per_byte=curve.per_byte * factor,
        per_flop=curve.per_flop * factor,
        sharpness=curve.sharpness,
    )


def _read(path: Path, kind: type[StageFile[Row]]) -> StageFile[Row]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError("it is larger than 16 MiB")
        return kind.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    raise SettingError(f"{path} is not as bench/gpu_suite.py writes it: {cause}")
