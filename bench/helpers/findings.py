"""A benchmark's figures beside their targets: printed, saved, and turned into an exit status."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    value: float
    least: float | None = None
    most: float | None = None

    def missed(self) -> bool:
        return not (
            (self.least is None or self.value >= self.least)
            and (self.most is None or self.value <= self.most)
        )

    def __str__(self) -> str:
        bounds = [
            f"{word} {bound:g}"
            for word, bound in (("at least", self.least), ("at most", self.most))
            if bound is not None
        ]
        return f"{self.name:76} {self.value:9.4g}  {', '.join(bounds)}{'  MISSED' * self.missed()}".rstrip()


def report(findings: Iterable[Finding], table: Path | None = None) -> int:
    """Returns 1 if a target was missed."""
    rows = []
    for finding in findings:
        print(finding, flush=True)
        rows.append(finding)
    if table is not None:
        with table.open("w", newline="") as file:
            rounded = [row._replace(value=float(f"{row.value:.4g}")) for row in rows]
            csv.writer(file, lineterminator="\n").writerows([Finding._fields, *rounded])
    return int(any(row.missed() for row in rows))
