"""Plots, the report and W&B runs. The results are saved first, so a failure is only a warning."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from batchline_lab.results import tracking
from batchline_lab.results.answers import answer_lines
from batchline_lab.results.page import write_report
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import PointRecord
from batchline_lab.results.store import Store
from batchline_lab.results.table import cells_of
from batchline_lab.sweep.identity import digest

THROUGHPUT_LATENCY = "throughput_latency.png"
HEAT_MAPS = "heat_maps.png"
REPORT = "report.html"
LOGGED = "logged-to-wandb"
RECORDS = ("requests.csv", "steps.npz", "slots.npz")
MOST_RECORD_BYTES = 2**30  # in an artifact
MOST_ANSWER_LINES = 200


def track_point(store: Store, record: PointRecord, name: str, console: Console) -> None:
    """A point that could not be logged is tried again when the sweep resumes."""
    point = record["point"]
    logged = store.folder(point) / LOGGED
    with _survivable("W&B logging", console):
        settings = tracking.Tracking.model_validate(record["config"]["wandb"])
        if logged.exists() or tracking.resolve_mode(settings.mode) == "disabled":
            return
        tracking.log_run(
            settings=settings,
            folder=store.root,
            group=_group(store),
            name=name or point,
            config={**record["config"], "provenance": record["provenance"]},
            summary={
                **PointResult.from_record(record).metrics,
                **record["facts"],
                "status": record["status"],
                "error": record["error"],
                "point": point,
            },
            steps=store.columns(point, "steps") if record["status"] == "ok" else {},
            commit=record["provenance"]["commit"],
        )
        logged.touch()


def track_sweep(
    store: Store,
    records: Sequence[PointRecord],
    results: Sequence[PointResult],
    axes: Sequence[str],
    console: Console,
) -> None:
    """Once for each table: resuming a finished sweep logs nothing, unless its logging failed."""
    logged = store.root / LOGGED
    with _survivable("Logging the sweep to W&B", console):
        first = next(record for record in records if record["status"] == "ok")
        settings = tracking.Tracking.model_validate(first["config"]["wandb"])
        if tracking.resolve_mode(settings.mode) == "disabled":
            return
        table = store.root / "results.csv"
        version = digest({"table": table.read_bytes()})
        if logged.exists() and logged.read_text() == version:
            return
        commits = list(dict.fromkeys(record["provenance"]["commit"] for record in records))
        plots = _present(store.root, [THROUGHPUT_LATENCY, HEAT_MAPS])
        report = _present(store.root, [REPORT])
        tracking.log_sweep(
            settings=settings,
            folder=store.root,
            group=_group(store),
            config={"axes": list(axes), "commits": commits},
            commit=commits[0] if len(commits) == 1 else None,
            answer="\n".join(answer_lines(results, axes)[:MOST_ANSWER_LINES]),
            rows=[cells_of(result) for result in results],
            plots=plots,
            files=[table, *report, *plots, *_point_files(store, results, console)],
        )
        logged.write_text(version)


def draw_point(store: Store, result: PointResult, label: str, console: Console) -> None:
    path = store.folder(result.point) / "timeline.png"
    if not result.settings["plots"] or path.exists():
        return
    from batchline_lab.results import plots  # Matplotlib is slow to load

    with _survivable("Drawing the timeline", console):
        plot = plots.plot_timeline(store.columns(result.point, "slots"), result, label)
        plots.save(plot.figure, path)


def draw_sweep(
    store: Store, results: Sequence[PointResult], axes: Sequence[str], console: Console
) -> None:
    for name in (THROUGHPUT_LATENCY, HEAT_MAPS, REPORT):  # they show an earlier launch's points
        (store.root / name).unlink(missing_ok=True)

    timed = [result for result in results if result.is_timed]
    shown = timed or [result for result in results if result.ran]
    if not shown or not shown[0].settings["plots"]:
        return
    from batchline_lab.results import plots

    def keep(plot: plots.Plot, name: str) -> None:
        plots.save(plot.figure, store.root / name)
        if plot.omission:
            console.print(f"{name}: {plot.omission}. The table has every point.")

    numbers = {result.point: number for number, result in enumerate(results, start=1)}
    with _survivable("Drawing throughput against latency", console):
        keep(plots.plot_throughput_latency(shown, axes, numbers), THROUGHPUT_LATENCY)
    if len(axes) > 1:
        with _survivable("Drawing the heat maps", console):
            keep(plots.plot_heat_maps(shown, axes), HEAT_MAPS)


def report_sweep(
    store: Store,
    records: Sequence[PointRecord],
    results: Sequence[PointResult],
    axes: Sequence[str],
    console: Console,
) -> Path | None:
    """After `draw_sweep`, whose plots it holds."""
    path = store.root / REPORT
    with _survivable("Writing the report", console):
        write_report(
            path=path,
            store=store,
            records=records,
            results=results,
            axes=axes,
            plots=_present(store.root, [THROUGHPUT_LATENCY, HEAT_MAPS]),
        )
        return path
    return None


def _group(store: Store) -> str:
    return f"{store.root.name}-{digest({'folder': store.root})[:6]}"


def _point_files(store: Store, results: Sequence[PointResult], console: Console) -> list[Path]:
    folders = dict.fromkeys(store.folder(result.point) for result in results)
    summaries = [path for folder in folders for path in _present(folder, ["point.json"])]
    records = [path for folder in folders for path in _present(folder, RECORDS)]
    if sum(path.stat().st_size for path in records) > MOST_RECORD_BYTES:
        console.print("The request and step records exceed 1 GiB, so W&B's artifact lacks them.")
        return summaries
    return [*summaries, *records]


def _present(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


@contextmanager
def _survivable(action: str, console: Console) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        console.print(f"warning: {action} failed, and the results are kept: {error!r}")
