"""Plots and W&B runs. The results are saved first, so a failure here is only a warning."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from batchline_lab.results import tracking
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import PointRecord
from batchline_lab.results.store import Store
from batchline_lab.sweep.identity import digest


def track_point(store: Store, record: PointRecord, name: str, console: Console) -> None:
    """A point that could not be logged is tried again when the sweep resumes."""
    point = record["point"]
    logged = store.folder(point) / "logged-to-wandb"
    with _survivable("W&B logging", console):
        settings = tracking.Tracking.model_validate(record["config"]["wandb"])
        if logged.exists() or tracking.resolve_mode(settings.mode) == "disabled":
            return
        tracking.log_run(
            settings=settings,
            folder=store.root,
            group=f"{store.root.name}-{digest({'folder': store.root})[:6]}",
            name=name or point,
            config={**record["config"], "provenance": record["provenance"]},
            summary={
                **record["metrics"],
                **record["facts"],
                "status": record["status"],
                "error": record["error"],
                "point": point,
            },
            steps=store.columns(point, "steps") if record["status"] == "ok" else {},
        )
        logged.touch()


def draw_point(store: Store, result: PointResult, console: Console) -> None:
    path = store.folder(result.point) / "timeline.png"
    if not result.settings["plots"] or path.exists():
        return
    from batchline_lab.results import plots  # Matplotlib is slow to load

    with _survivable("Drawing the timeline", console):
        plots.plot_timeline(store.columns(result.point, "slots"), result, path)


def draw_sweep(
    store: Store, results: Sequence[PointResult], axes: Sequence[str], console: Console
) -> None:
    throughput_latency = store.root / "throughput_latency.png"
    heat_maps = store.root / "heat_maps.png"
    # They would show an earlier launch's points.
    throughput_latency.unlink(missing_ok=True)
    heat_maps.unlink(missing_ok=True)

    timed = [result for result in results if result.is_timed]
    shown = timed or [result for result in results if result.ran]
    if not shown or not results[0].settings["plots"]:
        return
    from batchline_lab.results import plots

    with _survivable("Drawing the plots", console):
        plots.plot_throughput_latency(shown, axes, throughput_latency)
        if len(axes) > 1:
            plots.plot_heat_maps(shown, axes, heat_maps)


@contextmanager
def _survivable(action: str, console: Console) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        console.print(f"warning: {action} failed, and the results are kept: {error!r}")
