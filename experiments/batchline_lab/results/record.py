"""The content of a point.json. docs/results.md describes the format.

Records are dictionaries, so that fields written by another release survive a rewrite.
"""

import json
import math
from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from batchline_lab.measure.intervals import Deviations
from batchline_lab.measure.metrics import Figures
from batchline_lab.results.provenance import Provenance

RESULTS_FORMAT_VERSION = 1

# A point's settings as they were given, which may be invalid.
Config = dict[str, JsonValue]
Status = Literal["ok", "failed"]


class Facts(TypedDict, total=False):
    """How a point ran. A failed one has none."""

    timing: str  # "measured", "simulated", or why it is not a timing
    backend: str | None
    device: str
    # Of a simulated point. docs/simulator.md describes them.
    cost_model: str
    expected_tpot_error: float | None
    expected_tpot_error_p90: float | None
    expected_ttft_error: float | None
    expected_ttft_error_p90: float | None
    outside_validation: str


class PointRecord(TypedDict):
    format_version: int
    point: str
    status: Status
    error: str | None
    config: Config
    metrics: Figures
    repeats: list[Figures]
    facts: Facts
    notes: list[str]
    provenance: Provenance
    batch_deviations: NotRequired[list[Deviations]]  # of each repeat
    traceback: NotRequired[str]
    # Releases up to 42ae1b0 stored none of these.
    inputs: NotRequired[dict[str, str]]  # see versions.py
    launched_at: NotRequired[float]  # Unix time
    job: NotRequired[int]  # its place in that launch's grid


def to_json(record: PointRecord) -> bytes:
    return json.dumps(_finite(record), indent=1).encode()


def from_json(content: bytes) -> PointRecord:
    record: PointRecord = json.loads(content)
    return record


def _finite(value: object) -> object:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
