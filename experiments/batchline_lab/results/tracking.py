"""Logs finished points to W&B. Results are on disk first, so nothing here can lose one."""

import math
import netrc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from batchline.checks import SettingError
from batchline_lab.measure.records import Columns
from batchline_lab.sweep.settings import Tracking

MOST_STEPS = 1000


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def resolve_mode(mode: str) -> str:
    if mode == "online" and not _has_key():
        raise SettingError("wandb.mode=online needs a key: run `wandb login`, or set WANDB_API_KEY")
    if mode != "auto":
        return mode
    if (chosen := os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return chosen
    return "online" if _has_key() else "offline"


def thin(steps: Columns) -> list[dict[str, float]]:
    """Every nth step, so that at most MOST_STEPS remain."""
    count = len(steps.get("start_s", ()))
    return [
        {"step": index}
        | {name: x[index].item() for name, x in steps.items() if not math.isnan(x[index])}
        for index in range(0, count, max(1, math.ceil(count / MOST_STEPS)))
    ]


def log_run(
    settings: Tracking,
    folder: Path,
    group: str,
    name: str,
    config: Mapping[str, Any],
    summary: Mapping[str, Any],
    steps: Columns,
) -> None:
    mode: Any = resolve_mode(settings.mode)
    if mode == "disabled":
        return
    if (
        mode == "offline"
    ):  # init(mode="offline") alone still sends telemetry; these must precede the import
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    import wandb

    # The system sampler would run through later points and disturb their timings.
    quiet = wandb.Settings(
        silent=True, console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True
    )
    names = {"project": settings.project, "entity": settings.entity, "group": group, "name": name}
    run = wandb.init(dir=folder, config=dict(config), mode=mode, settings=quiet, **names)  # type: ignore[arg-type]
    try:
        for row in thin(steps):
            run.log({f"steps/{key}": value for key, value in row.items()}, step=int(row["step"]))
        run.summary.update({key: value for key, value in summary.items() if value is not None})
    finally:
        run.finish(exit_code=int(summary.get("status", "ok") != "ok"))
