"""What a sweep prints while it runs, and at its end."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import PointRecord

# Called with the number of requests as a run begins; returns what to call as each one finishes.
BeginRun = Callable[[int], Callable[[], None]]


def make_console() -> Console:
    """Return a console that prints users' text as it is, with no markup and no breaks in paths."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


@contextmanager
def request_progress(console: Console, heading: str) -> Iterator[BeginRun]:
    """Show a progress bar. To spare timings, it has no thread and at most 100 redraws a run."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(heading, total=None)

    def begin(total: int) -> Callable[[], None]:
        bar.reset(task, total=total)
        redraw_every = total // 100 + 1

        def advance() -> None:
            is_due = bar.tasks[0].completed % redraw_every == 0
            bar.update(task, advance=1, refresh=is_due)

        return advance

    with bar:
        yield begin


def point_line(heading: str, record: PointRecord, reused: bool) -> str:
    if record["status"] != "ok":
        return f"{heading}: failed"
    parts = [
        f"{record['metrics']['completed']:,.0f} requests",
        f"{record['metrics']['output_throughput']:,.1f} tok/s",
        record["facts"]["timing"],
    ]
    if reused:
        parts.append("from an earlier run")
    return f"{heading}: {', '.join(parts)}"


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
