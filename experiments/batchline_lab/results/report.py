"""What a sweep prints at its end."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console

from batchline_lab.results.answers import answer_lines
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.screen_table import print_tables

MAX_PRINTED_AXES = 10


def print_summary(
    console: Console,
    results: Sequence[PointResult],
    axes: Sequence[str],
    notes: Iterable[str],
    root: Path,
) -> None:
    if len(axes) <= MAX_PRINTED_AXES:
        print_tables(console, results, axes)
    else:
        console.print(f"The points differ in {len(axes)} settings, too many for a printed table.")
    for line in [*dict.fromkeys(notes), *answer_lines(results, axes)]:
        console.print(line)

    console.print(f"Results: {root / 'results.csv'}")
    console.print(f"Plots, and each point's records: {root}")


def print_sync_command(console: Console, root: Path) -> None:
    if any(root.glob("wandb/offline-run-*")):
        runs = shlex.quote(str(root / "wandb"))
        console.print(f"W&B logged offline. To upload: wandb sync {runs}/offline-run-*")


def explain_failures(
    results: Sequence[PointResult], axes: Sequence[str], causes: Mapping[str, str]
) -> list[str]:
    """Give one message for each error, from the full `causes` of its points.

    It names the points only if others ran.
    """
    alike = defaultdict(list)
    for result in results:
        if not result.ran:
            alike[result.error].append(result)
    others_ran = any(result.ran for result in results)
    messages = []
    for failed in alike.values():
        # Only the first point to read a refused file has its line.
        fullest = max(failed, key=lambda result: len(causes[result.point]))
        opening, *quoted = causes[fullest.point].split("\n")
        more = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        place = f" (at {fullest.describe(axes)}{more})" if others_ran else ""
        messages.append("\n".join([opening + place, *quoted]))
    return messages
