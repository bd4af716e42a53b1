"""From points to a table, and from the table to answers: the Pareto front and the best setting."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from batchline_lab.measure.metrics import STANDARD_METRICS
from batchline_lab.results.store import RESULTS_FORMAT_VERSION, Record
from batchline_lab.sweep.settings import flatten

Row = dict[str, Any]
LEADING_SETTINGS = (
    *(
        "block_size",
        "chunk_size",
        "max_num_seqs",
        "num_blocks",
        "policy",
        "backend",
        "executor",
        "model",
    ),
    *("hardware", "tensor_parallel", "weight_dtype", "engine_profile", "workload", "study", "seed"),
)
SIMULATOR_ONLY = ("hardware", "hardware.path", "tensor_parallel", "weight_dtype", "engine_profile")
# These pose the question; the other settings answer it. Only answers to one question are compared.
CONDITIONS = (
    "executor",
    "model",
    "hardware",
    "tensor_parallel",
    "engine_profile",
    "workload",
    "seed",
    "slo",
    "capacity",
)
NEAR_TIE = 0.01


def swept_axes(records: Sequence[Record]) -> list[str]:
    """The settings that differ between points. A group or a case stands for the settings that follow from it."""
    settings = [flatten(record["config"]) for record in records]
    names = list({name: None for row in settings for name in row})
    axes = [name for name in names if len({repr(row.get(name)) for row in settings}) > 1]

    def follows_from(name: str, parent: str) -> bool:
        pairs = {(repr(row.get(parent)), repr(row.get(name))) for row in settings}
        return (
            parent in axes and parent != name and len(pairs) == len({value for value, _ in pairs})
        )

    return [
        name
        for name in axes
        if not (follows_from(name, "case") or follows_from(name, name.partition(".")[0]))
    ]


def build_table(records: Sequence[Record]) -> list[Row]:
    rows = []
    for record in records:
        settings = flatten(record["config"])
        if settings["executor"] != "sim":
            settings |= dict.fromkeys(SIMULATOR_ONLY)
        row = (
            dict.fromkeys(LEADING_SETTINGS)
            | {"status": record["status"]}
            | dict.fromkeys(STANDARD_METRICS)
        )
        row |= {"timing": None, "error": record["error"], "pareto": False, "best": False}
        row |= record["metrics"] | settings | record["facts"]
        rows.append(row | {"point": record["point"], "format_version": RESULTS_FORMAT_VERSION})
    for rivals in _comparable(rows):
        costs = [
            (-row[merit(rivals)], row["p99_ttft_ms"], row["p99_itl_ms"] or 0.0) for row in rivals
        ]
        for row, on_front in zip(rivals, pareto_front(costs), strict=True):
            row["pareto"] = on_front
        if winner := best_of(rivals):
            winner["best"] = True
    return rows


def is_timed(row: Row) -> bool:
    return row["status"] == "ok" and row["timing"] in ("measured", "simulated")


def merit(rows: Sequence[Row]) -> str:
    """The column that is traded against latency."""
    return "capacity_rps" if all("capacity_rps" in row for row in rows) else "output_throughput"


def _comparable(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in filter(is_timed, rows):
        groups[
            repr([value for name, value in row.items() if name.partition(".")[0] in CONDITIONS])
        ].append(row)
    return list(groups.values())


def pareto_front(costs: Sequence[tuple[float, ...]]) -> list[bool]:
    """Which points no other matches on every cost and beats on one."""
    return [
        not any(
            other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in costs
        )
        for own in costs
    ]


def best_of(rivals: Sequence[Row]) -> Row | None:
    """The highest capacity, or else goodput, within the limits.

    Below saturation every setting keeps up with the arrivals, so near ties go to the lowest mean latency.
    """
    eligible = [row for row in rivals if row["meets_slo"]]
    score = "capacity_rps" if "capacity_rps" in rivals[0] else "request_goodput"
    top = max((row[score] for row in eligible), default=0)
    return min(
        (row for row in eligible if row[score] >= (1 - NEAR_TIE) * top),
        key=lambda row: row["mean_e2el_ms"],
        default=None,
    )


def describe(row: Row, axes: Sequence[str]) -> str:
    return " ".join(f"{axis}={show(row.get(axis))}" for axis in axes)


def show(value: Any) -> str:
    """As an override would spell it."""
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
