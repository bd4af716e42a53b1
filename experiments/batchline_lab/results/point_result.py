"""One point as tables and plots see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batchline_lab.measure.metrics import Figures
from batchline_lab.results.axes import flatten, show
from batchline_lab.results.record import Config, Facts, PointRecord, Status

SIMULATOR_ONLY = ("hardware", "hardware.path", "tensor_parallel", "weight_dtype", "engine_profile")


@dataclass(frozen=True, kw_only=True)
class PointResult:
    point: str
    status: Status
    error: str | None = None
    settings: Config = field(default_factory=dict)  # flat
    metrics: Figures = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    pareto: bool = False
    best: bool = False

    @classmethod
    def from_record(cls, record: PointRecord) -> "PointResult":
        settings = flatten(record["config"])
        if settings["executor"] != "sim":
            settings.update(dict.fromkeys(SIMULATOR_ONLY))
        if "backend" in record["facts"]:  # the one that ran, where `auto` was asked for
            settings["backend"] = record["facts"]["backend"]
        return cls(
            point=record["point"],
            status=record["status"],
            error=record["error"],
            settings=settings,
            metrics=record["metrics"],
            facts=record["facts"],
        )

    @property
    def ran(self) -> bool:
        return self.status == "ok"

    @property
    def is_timed(self) -> bool:
        return self.ran and self.facts["timing"] in ("measured", "simulated")

    @property
    def meets_slo(self) -> bool:
        return bool(self.metrics["meets_slo"])

    def figure(self, metric: str) -> float:
        """An undefined one, such as the ITL of one-token outputs, counts as 0."""
        return self.metrics[metric] or 0.0

    def describe(self, axes: Sequence[str]) -> str:
        return " ".join(f"{axis}={show(self.settings.get(axis))}" for axis in axes)
