"""One reading of a file: what was asked for, and what has been understood so far."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces.names import Field

MOST_LISTED = 12
LABELS: dict[Field, str] = {
    "time": "time",
    "input_len": "prompt length",
    "output_len": "output length",
    "prompt": "prompt",
    "hashes": "hashes",
    "conversation": "conversation",
}


@dataclass
class Reading:
    path: Path
    time_unit: str | None
    mapping: ColumnNames
    used: dict[tuple[Field, str], None] = field(default_factory=dict)  # ordered sets
    unused: dict[str, None] = field(default_factory=dict)
    remarks: dict[str, None] = field(default_factory=dict)
    _skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: dict[str, int] = field(default_factory=dict)

    def skip(self, kind: str, line: int) -> None:
        self._skipped[kind] += 1
        self._first_skipped.setdefault(kind, line)

    def remark(self, sentence: str) -> None:
        self.remarks[sentence] = None

    def account(self, time_unit: str) -> tuple[str, ...]:
        """Sentences for the user."""
        used = [
            f"{label} from {name!r}" + (f" ({time_unit})" if used_for == "time" else "")
            for wanted, label in LABELS.items()
            for used_for, name in self.used
            if used_for == wanted
        ]
        sentences = [f"Columns: {_listed(used)}."]
        if self.unused:
            sentences.append(
                "Not used, though they look like a time, a length or a prompt: "
                f"{_listed([repr(name) for name in self.unused])}. workload.columns chooses others."
            )
        if self._skipped:
            sentences.append(f"Skipped: {_listed([*map(self._on_skipped, self._skipped)])}.")
        return (*sentences, *self.remarks)

    def _on_skipped(self, kind: str) -> str:
        count = self._skipped[kind]
        place = "from line" if count > 1 else "line"
        return f"{count:,} x {kind} ({place} {self._first_skipped[kind]:,})"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MOST_LISTED:,} more" if len(items) > MOST_LISTED else ""
    return ", ".join(items[:MOST_LISTED]) + more
