"""One launch of a sweep. Its jobs may run in other processes, so they meet only through files."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from batchline.checks import SettingError
from batchline_lab.results import tracking
from batchline_lab.results.answers import build_table, is_timed, swept_axes
from batchline_lab.results.provenance import provenance
from batchline_lab.results.report import point_line, request_progress
from batchline_lab.results.store import Record, Store, point_id, write_atomically, write_rows
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.settings import Tracking, flatten, parse_settings

# These change no result, so changing them does not stop a sweep from resuming.
PRESENTATION = ("wandb", "plots")


@dataclass(frozen=True)
class Launch:
    store: Store
    folder: Path  # holds a file per finished job, which names its point

    def run_job(
        self, number: int, total: int, label: str, config: dict[str, Any], console: Console
    ) -> None:
        heading = f"[{number + 1}/{total}] {label}".strip()
        record, reused = self._obtain(config, heading, console)
        write_atomically(self.folder / f"{number}.point", record["point"].encode())
        if number % (total // 100 + 1) == 0:  # the table is rebuilt from every point so far
            self.write_table()
        console.print(point_line(heading, record, reused))
        if record["status"] == "ok":
            self.track(record, label, console)
            self._draw_timeline(record, console)

    def _obtain(
        self, config: dict[str, Any], heading: str, console: Console
    ) -> tuple[Record, bool]:
        identity = {key: value for key, value in config.items() if key not in PRESENTATION}
        record: Record = {
            "point": point_id(identity),
            "status": "failed",
            "error": None,
            "config": config,
        }
        record |= {
            "metrics": {},
            "repeats": [],
            "facts": {},
            "notes": [],
            "provenance": provenance(),
        }
        try:
            settings = parse_settings(config)
            tracking.resolve_mode(settings.wandb.mode)
            point = Point(settings)
        except Exception as error:
            return self.store.save(record | _failure(error), None), False
        record["point"] = point_id(identity | {"inputs": point.inputs()})
        if (stored := self.store.load(record["point"])) and stored["status"] == "ok":
            return self.store.save_record(stored | {"config": config}), True
        try:
            with request_progress(console, heading) as progress:
                outcome = point.run(progress)._asdict()
        except Exception as error:
            return self.store.save(record | _failure(error), None), False
        run = outcome.pop("run")
        return self.store.save(record | outcome | {"status": "ok"}, run), False

    def records(self) -> list[Record]:
        """This launch's points, in the grid's order. Other points in the folder stay out of its table."""
        jobs = sorted(self.folder.glob("*.point"), key=lambda path: int(path.stem))
        return [record for job in jobs if (record := self.store.load(job.read_text()))]

    def write_table(self) -> None:
        if records := self.records():
            write_rows(self.store.root / "results.csv", build_table(records))

    def track(self, record: Record, name: str, console: Console) -> None:
        """A point that could not be logged is tried again when the sweep resumes."""
        logged = self.store.folder(record["point"]) / "logged-to-wandb"
        with _survivable("W&B logging", console):
            settings = Tracking(**record["config"]["wandb"])
            if logged.exists() or tracking.resolve_mode(settings.mode) == "disabled":
                return
            steps = self.store.columns(record["point"], "steps") if record["status"] == "ok" else {}
            config = record["config"] | {"provenance": record["provenance"]}
            summary = (
                record["metrics"]
                | record["facts"]
                | {key: record[key] for key in ("status", "error", "point")}
            )
            group = f"{self.store.root.name}-{point_id({'folder': self.store.root})[:6]}"
            tracking.log_run(
                settings, self.store.root, group, name or record["point"], config, summary, steps
            )
            logged.touch()

    def _draw_timeline(self, record: Record, console: Console) -> None:
        config, path = record["config"], self.store.folder(record["point"]) / "timeline.png"
        if config["plots"] and not path.exists():
            from batchline_lab.results.plots import plot_timeline

            with _survivable("Drawing the timeline", console):
                plot_timeline(
                    self.store.columns(record["point"], "slots"),
                    flatten(config) | record["facts"],
                    path,
                )

    def draw(self, records: list[Record], console: Console) -> None:
        paths = [self.store.root / name for name in ("throughput_latency.png", "heat_maps.png")]
        for path in paths:  # they would show an earlier launch's points
            path.unlink(missing_ok=True)
        rows, axes = build_table(records), swept_axes(records)
        rows = [row for row in rows if is_timed(row)] or [
            row for row in rows if row["status"] == "ok"
        ]
        if rows and records[0]["config"]["plots"]:
            from batchline_lab.results.plots import plot_heat_maps, plot_throughput_latency

            with _survivable("Drawing the plots", console):
                plot_throughput_latency(rows, axes, paths[0])
                if len(axes) > 1:
                    plot_heat_maps(rows, axes, paths[1])


def _failure(error: Exception) -> dict[str, str]:
    if isinstance(error, SettingError):
        return {"error": str(error)}
    return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


@contextmanager
def _survivable(action: str, console: Console) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        console.print(f"warning: {action} failed, and the results are kept: {error!r}")
