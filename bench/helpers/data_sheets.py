"""A profile for a card of which only the data sheet is known.

It is taken to reach the same shares of its peaks as the cards whose operators were timed.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from batchline_lab.simulation.hardware import PROFILE_FORMAT_VERSION, Hardware
from batchline_lab.simulation.operators import Roofline

REFERENCE_CARDS = ("h100", "h200", "b200")  # those with every operator's curve
ROW_TILE = 64  # of their tensor cores
FP8_ARITHMETIC = ("gemm_fp8", "gemm_fp8_block", "experts_fp8")


class DataSheet(NamedTuple):
    memory_bytes: int  # usable, so a little under the nominal size
    peak_flops: dict[str, float]  # dense, on tensor cores
    peak_bandwidth: float
    link_bandwidth: float | None = None  # one way


def profile_from_sheet(name: str, sheet: DataSheet, references: Sequence[Hardware]) -> Hardware:
    curves = {}
    for operator in references[0].operators:
        if _has_the_parts_for(operator, sheet):
            scaled = [_scaled(operator, card, sheet) for card in references]
            curves[operator] = Roofline._make(map(fmean, zip(*scaled, strict=True)))
    cards = ", ".join(card.name.upper() for card in references)
    return Hardware(
        format_version=PROFILE_FORMAT_VERSION,
        name=name,
        source=f"vLLM's kernels on the {cards}, scaled to the data sheet of {name}",
        memory_bytes=sheet.memory_bytes,
        peak_flops=sheet.peak_flops,
        peak_bandwidth=sheet.peak_bandwidth,
        element_bytes=2,
        gemm_row_tile=ROW_TILE,
        operators=curves,
        overheads={},
        basis="data sheet",
        link_bandwidth=sheet.link_bandwidth,
    )


def _has_the_parts_for(operator: str, sheet: DataSheet) -> bool:
    if operator.startswith("all_reduce"):
        return sheet.link_bandwidth is not None
    return operator not in FP8_ARITHMETIC or "fp8" in sheet.peak_flops


def _scaled(operator: str, card: Hardware, sheet: DataSheet) -> Roofline:
    """Latencies, and so `fixed` and `per_depth`, are on no data sheet and stay as they are."""
    curve = card.operators[operator]
    if operator.startswith("all_reduce"):
        assert card.link_bandwidth and sheet.link_bandwidth
        slower_links = card.link_bandwidth / sheet.link_bandwidth
        return curve._replace(
            per_byte=curve.per_byte * slower_links,
            per_item=curve.per_item * math.sqrt(slower_links),  # its items are a root of bytes
        )
    dtype = "fp8" if operator in FP8_ARITHMETIC else "bf16"
    slower_memory = card.peak_bandwidth / sheet.peak_bandwidth
    return curve._replace(
        per_byte=curve.per_byte * slower_memory,
        per_flop=curve.per_flop * card.peak_flops[dtype] / sheet.peak_flops[dtype],
        per_item=curve.per_item * slower_memory,
    )
