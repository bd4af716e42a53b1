"""What a sweep prints at its end."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console

from batchline_lab.results.answers import answer_lines
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.screen_table import print_tables


def print_summary(
    console: Console,
    results: Sequence[PointResult],
    axes: Sequence[str],
    notes: Iterable[str],
    root: Path,
) -> None:
    print_tables(console, results, axes)
    for line in [*dict.fromkeys(notes), *answer_lines(results, axes)]:
        console.print(line)

    console.print(f"Results: {root / 'results.csv'}")
    console.print(f"Plots, and each point's records: {root}")
    if any(root.glob("wandb/offline-run-*")):
        runs = shlex.quote(str(root / "wandb"))
        console.print(f"W&B logged offline. To upload: wandb sync {runs}/offline-run-*")


def explain_failures(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """One message for each cause. It names the points only if others ran."""
    points_by_cause = defaultdict(list)
    for result in results:
        if not result.ran:
            points_by_cause[str(result.error)].append(result.describe(axes))
    if not any(result.ran for result in results):
        return list(points_by_cause)
    messages = []
    for cause, (first, *others) in points_by_cause.items():
        more = f" and {len(others)} more" if others else ""
        messages.append(f"{cause} (at {first}{more})")
    return messages
