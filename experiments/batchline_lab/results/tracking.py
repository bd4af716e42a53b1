"""Logs points and sweeps to W&B. Results are on disk first, so nothing here can lose one."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, Unpack

from batchline.checks import SettingError
from batchline_lab.measure.records import Columns
from batchline_lab.results.record import show
from batchline_lab.section import Section

if TYPE_CHECKING:
    from wandb import Settings
    from wandb.sdk.wandb_run import Run

Mode = Literal["online", "offline", "disabled"]
UPLOADING_MODES = ("online", "run", "shared")  # as W&B names them
MAX_STEPS = 1000
MAX_IN_NAME = 128  # of an artifact


class Tracking(Section):
    """The `wandb` settings."""

    mode: Literal["auto", Mode] = "auto"
    project: str = "batchline"
    entity: str | None = None


class RunHeader(TypedDict):
    """Where a W&B run goes, and what identifies it."""

    settings: Tracking
    folder: Path
    group: str
    name: str
    config: Mapping[str, object]
    commit: NotRequired[str | None]


def resolve_mode(mode: Literal["auto", Mode]) -> Mode:
    if mode != "auto":
        return mode
    settings = _own_settings()
    if settings.mode == "disabled":
        return "disabled"
    may_upload = settings.mode in UPLOADING_MODES and not _ignores_a_mode(settings)
    return "online" if may_upload and _is_logged_in(settings) else "offline"


def require_login() -> None:
    if not _is_logged_in(_own_settings()):
        raise SettingError(
            "wandb.mode=online needs a login: run `wandb login`, "
            "or set WANDB_API_KEY or WANDB_IDENTITY_TOKEN_FILE"
        )


def _own_settings() -> "Settings":
    """Have W&B read its settings. `wandb.setup` would also start its service, which reports use."""
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"), silent=True)
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def _is_logged_in(settings: "Settings") -> bool:
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(
        settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url)
    )


def _ignores_a_mode(settings: "Settings") -> bool:
    """Return whether W&B skipped a settings file that may have been meant to say "offline"."""
    if "WANDB_MODE" in os.environ:
        return False
    files = settings.read_system_settings()
    paths = {Path(settings.settings_workspace), Path(settings.settings_system or "")}
    unread = [path for path in paths - set(files.sources) if path.is_file()]
    is_overlooked = any(b"mode" in path.read_bytes().lower() for path in unread)
    return is_overlooked or files.all().get("mode", settings.mode) != settings.mode


def thin(steps: Columns) -> list[dict[str, float]]:
    """Return every nth step, so that at most MAX_STEPS remain."""
    count = len(steps.get("start_s", ()))
    stride = max(1, math.ceil(count / MAX_STEPS))
    thinned = []
    for index in range(0, count, stride):
        step = {"step": index} | {name: column[index].item() for name, column in steps.items()}
        thinned.append({name: value for name, value in step.items() if not math.isnan(value)})
    return thinned


def log_run(summary: Mapping[str, object], steps: Columns, **header: Unpack[RunHeader]) -> None:
    if resolve_mode(header["settings"].mode) == "disabled":
        return
    with _open_run(header, job_type="point", failed=summary.get("status", "ok") != "ok") as run:
        for step in thin(steps):
            run.log({f"steps/{key}": value for key, value in step.items()}, step=int(step["step"]))
        run.summary.update({key: value for key, value in summary.items() if value is not None})


def log_sweep(
    answer: str,
    rows: Sequence[Mapping[str, object]],
    plots: Sequence[Path],
    files: Sequence[Path],
    **header: Unpack[RunHeader],
) -> None:
    """Log one more run in the points' group. Its artifact holds `files`, laid out as on disk."""
    with _open_run(header, job_type="sweep") as run:
        import wandb

        columns, cells = _table_of(rows)
        table = wandb.Table(columns=list(columns), data=cells)
        images = {plot.stem: wandb.Image(str(plot)) for plot in plots}
        run.log({"results": table, **images})
        run.summary.update({"answer": answer, "points": len(rows)})

        name = re.sub(r"[^A-Za-z0-9_.-]", "_", header["group"])[-MAX_IN_NAME:]
        artifact = wandb.Artifact(name, type="sweep", metadata={"commit": header.get("commit")})
        for file in files:
            artifact.add_file(str(file), name=file.relative_to(header["folder"]).as_posix())
        run.log_artifact(artifact)


def _table_of(rows: Sequence[Mapping[str, object]]) -> tuple[list[str], list[list[object]]]:
    """Return a table's columns and cells. W&B types each column, so mixed ones become text."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = []
    for name in names:
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        if not (kinds <= {int, float} or kinds == {bool}):
            values = [None if value is None else show(value) for value in values]
        columns.append(values)
    return names, [list(row) for row in zip(*columns, strict=True)]


@contextmanager
def _open_run(header: RunHeader, job_type: str, failed: bool = False) -> Iterator["Run"]:
    settings = header["settings"]
    mode = resolve_mode(settings.mode)
    if mode == "offline":
        # init(mode="offline") alone still sends telemetry. These must precede it.
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    import wandb

    quiet = wandb.Settings(
        silent=True,
        console="off",
        x_disable_stats=True,  # the sampler would run through later points, and disturb timings
        x_disable_meta=True,
        x_save_requirements=False,
        save_code=False,
        disable_git=True,  # it would take the commit of whatever repository the user is in
        git_commit=header.get("commit"),
    )
    run = wandb.init(
        dir=header["folder"],
        project=settings.project,
        entity=settings.entity,
        group=header["group"],
        name=header["name"],
        job_type=job_type,
        config=dict(header["config"]),
        mode=mode,
        settings=quiet,
    )
    # An artifact's files wait there for `wandb sync`. By default they would fill the home folder.
    stages_here = mode == "offline" and "WANDB_DATA_DIR" not in os.environ
    if stages_here:
        os.environ["WANDB_DATA_DIR"] = str(header["folder"].resolve() / "wandb")
    try:
        yield run
    except BaseException:
        failed = True
        raise
    finally:
        run.finish(exit_code=int(failed))
        if stages_here:
            del os.environ["WANDB_DATA_DIR"]
