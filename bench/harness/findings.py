"""A command's figures beside their targets: printed, saved, and turned into an exit status."""

import csv
import resource
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    """A figure and the bounds of its target. The fields are the columns of a saved table."""

    name: str  # for people, and free to be reworded
    value: float | None  # None where it was not measured
    least: float | None = None
    most: float | None = None
    key: str | None = None  # for programs, such as the paper's: stable, and unique in its table

    def missed(self) -> bool:
        if self.value is None:
            return False
        # Asked this way round, a value of NaN misses any target.
        high_enough = self.least is None or self.value >= self.least
        low_enough = self.most is None or self.value <= self.most
        return not (high_enough and low_enough)

    def __str__(self) -> str:
        targets = []
        if self.least is not None:
            targets.append(f"at least {self.least:g}")
        if self.most is not None:
            targets.append(f"at most {self.most:g}")
        value = "not measured" if self.value is None else f"{self.value:9.4g}"
        line = f"{self.name:76} {value}  {', '.join(targets)}"
        if self.missed():
            line += "  MISSED"
        return line.rstrip()


def _save(findings: Iterable[Finding], table: Path) -> None:
    with table.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Finding._fields)
        for finding in findings:
            rounded = None if finding.value is None else float(f"{finding.value:.4g}")
            writer.writerow(finding._replace(value=rounded))


def report(findings: Iterable[Finding], table: Path | None = None) -> int:
    """Print each finding as it comes. Return 1 if a target was missed."""
    printed = []
    for finding in findings:
        print(finding, flush=True)
        printed.append(finding)
    if table is not None:
        _save(printed, table)
    return int(any(finding.missed() for finding in printed))


def speed_findings(name: str, speeds: Sequence[float]) -> Iterator[Finding]:
    for label, pick in (("median", statistics.median), ("min", min), ("max", max)):
        yield Finding(f"{name}: {label} output tokens/s", pick(speeds), key=f"{name}.{label}")


def peak_gb() -> float:
    """Return the most memory that this process has held."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
