"""Logs finished points to W&B. Results are on disk first, so nothing here can lose one."""

import math
import netrc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import urlparse

from batchline.checks import SettingError
from batchline_lab.measure.records import Columns
from batchline_lab.section import Section

Mode = Literal["online", "offline", "disabled"]
MOST_STEPS = 1000


class Tracking(Section):
    """The `wandb` settings."""

    mode: Literal["auto", Mode] = "auto"
    project: str = "batchline"
    entity: str | None = None


def resolve_mode(mode: Literal["auto", Mode]) -> Mode:
    if mode == "online" and not _has_key():
        raise SettingError("wandb.mode=online needs a key: run `wandb login`, or set WANDB_API_KEY")
    if mode != "auto":
        return mode
    from_environment = os.environ.get("WANDB_MODE")
    if from_environment == "disabled":
        return "disabled"
    if from_environment == "offline" or not _has_key():
        return "offline"
    return "online"


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def thin(steps: Columns) -> list[dict[str, float]]:
    """Every nth step, so that at most MOST_STEPS remain."""
    count = len(steps.get("start_s", ()))
    stride = max(1, math.ceil(count / MOST_STEPS))
    return [_step_at(steps, index) for index in range(0, count, stride)]


def _step_at(steps: Columns, index: int) -> dict[str, float]:
    step: dict[str, float] = {"step": index}
    for name, column in steps.items():
        if not math.isnan(column[index]):
            step[name] = column[index].item()
    return step


def log_run(
    settings: Tracking,
    folder: Path,
    group: str,
    name: str,
    config: Mapping[str, object],
    summary: Mapping[str, object],
    steps: Columns,
) -> None:
    mode = resolve_mode(settings.mode)
    if mode == "disabled":
        return
    if mode == "offline":
        # init(mode="offline") alone still sends telemetry. These must precede the import.
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    import wandb

    quiet = wandb.Settings(
        silent=True,
        console="off",
        x_disable_stats=True,  # the sampler would run through later points, and disturb timings
        x_disable_meta=True,
        disable_git=True,
    )
    run = wandb.init(
        dir=folder,
        project=settings.project,
        entity=settings.entity,
        group=group,
        name=name,
        config=dict(config),
        mode=mode,
        settings=quiet,
    )
    try:
        for step in thin(steps):
            run.log({f"steps/{key}": value for key, value in step.items()}, step=int(step["step"]))
        run.summary.update({key: value for key, value in summary.items() if value is not None})
    finally:
        failed = summary.get("status", "ok") != "ok"
        run.finish(exit_code=int(failed))
