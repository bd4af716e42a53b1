"""What a sweep prints while it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from batchline_lab.results.record import PointRecord

# Called with the number of requests as a run begins; returns what to call as each one finishes.
BeginRun = Callable[[int], Callable[[], None]]


def make_console() -> Console:
    """Users' text is printed as it is: no markup, and no line breaks inside paths."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


@contextmanager
def request_progress(console: Console, heading: str) -> Iterator[BeginRun]:
    """Redrawn a hundred times a run at most, and by no thread, so as not to disturb timings."""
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
