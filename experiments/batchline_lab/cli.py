"""The sweep command. Hydra expands the grid and launches the jobs; this prepares the folder and reports."""

import math
import os
import re
import shlex
import shutil
import sys
import uuid
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, cast

import hydra
from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchline.checks import SettingError
from batchline_lab.results.answers import build_table, describe, swept_axes
from batchline_lab.results.report import make_console, print_summary
from batchline_lab.results.store import Store
from batchline_lab.sweep.launch import Launch

INFORMATION_FLAGS = {
    "-h",
    "--help",
    "--hydra-help",
    "-c",
    "--cfg",
    "-i",
    "--info",
    "--version",
    "-sc",
    "--shell-completion",
}
MOST_POINTS = 10_000


def config_dir() -> Path:
    packaged = Path(__file__).resolve().with_name("conf")  # in a wheel
    return packaged if packaged.is_dir() else Path(__file__).resolve().parents[2] / "conf"


def main() -> int:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the message is ours to print
    arguments = sys.argv[1:]
    try:
        if any(argument.partition("=")[0] in INFORMATION_FLAGS for argument in arguments):
            _call_hydra(lambda _: None, arguments)
            return 0
        return _sweep(arguments)
    except (SettingError, HydraException, OmegaConfBaseException) as error:
        print(f"error: {_explain(error)}", file=sys.stderr)
        return 2


def _explain(error: Exception) -> str:
    message = re.split(r"\n+(?:Config search path|See https)", str(error))[0].strip()
    if unknown := re.match(r"Could not override '(.*)'\.", message):
        hint = (
            f"; it needs `{unknown[1].rpartition('.')[0]}` to be another option, or is misspelt"
            if "." in unknown[1]
            else ""
        )
        return f"{unknown[1]} is not a setting{hint}. --help lists the settings."
    if override := getattr(error, "override", None):
        message = f"cannot read {override!r}: {message}. Quote a value with special characters: key=\"'a value'\""
    return message


def _call_hydra(task: Any, arguments: Sequence[str]) -> None:
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        hydra.main(str(config_dir()), "config", version_base="1.3")(task)()
    finally:
        sys.argv = original


def _sweep(arguments: list[str]) -> int:
    is_override = [
        not argument.startswith("-") and ("=" in argument or argument.startswith("~"))
        for argument in arguments
    ]
    overrides = [argument for argument, kept in zip(arguments, is_override, strict=True) if kept]
    flags = [argument for argument, kept in zip(arguments, is_override, strict=True) if not kept]
    root, overrides = _take_output_dir(overrides)
    _count_points(_parse(overrides))
    launch = Launch(Store(root), root / ".launches" / uuid.uuid4().hex[:12])
    try:
        launch.folder.mkdir(parents=True)
        lock = FileLock(root / ".launches" / "lock").acquire(timeout=0)
    except Timeout:
        raise SettingError(f"output_dir={root} is in use by another sweep") from None
    except OSError as error:
        raise SettingError(f"output_dir={root} cannot be written: {error.strerror}") from None

    def job(config: DictConfig) -> None:
        _run_job(launch, overrides, config)

    with lock:
        launch.store.remove_unfinished()
        hydra_dir = QuotedString(
            str(launch.folder).replace("${", r"\${"), Quote.single
        ).with_quotes()
        resume = f"Finished points are kept: run the same command with output_dir={shlex.quote(str(root))} to resume."
        try:
            _call_hydra(job, ["--multirun", *overrides, f"hydra.sweep.dir={hydra_dir}", *flags])
        except KeyboardInterrupt:
            print(f"\nInterrupted. {resume}", file=sys.stderr)
            return 130
        except (SettingError, HydraException, OmegaConfBaseException):
            raise
        except Exception as error:  # a worker died, or the disk is full
            print(
                f"error: the sweep stopped: {type(error).__name__}: {error}\n{resume}",
                file=sys.stderr,
            )
            return 1
        status = _finish(launch)
        shutil.rmtree(launch.folder, ignore_errors=True)
        return status


def _take_output_dir(overrides: list[str]) -> tuple[Path, list[str]]:
    """It is needed before Hydra starts. Read as plain text, it may hold spaces and any other character."""
    given = [
        override.partition("=")[2] for override in overrides if override.startswith("output_dir=")
    ]
    path = given[-1] if given else "null"
    if len(path) > 1 and path[0] == path[-1] and path[0] in "'\"":
        path = path[1:-1]
    if path in ("null", ""):
        path = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    return Path(path).expanduser().resolve(), [
        _quoted(o) for o in overrides if not o.startswith("output_dir=")
    ]


def _quoted(override: str) -> str:
    """Hydra's grammar refuses names such as `trace (1).csv`, so a path that exists is quoted for it."""
    key, _, value = override.partition("=")
    if key.endswith(".path") and os.path.exists(os.path.expanduser(value)):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def _parse(overrides: Sequence[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(overrides))


def _unescaped(override: Override) -> str:
    """As the user typed it, without the backslashes that Hydra adds when it splits a sweep."""
    value = override.value()
    return f"{override.key_or_group}={value if isinstance(value, str) else override.get_value_element_as_str()}"


def _count_points(overrides: Sequence[Override]) -> int:
    sizes = {
        override.key_or_group: len(list(islice(override.sweep_iterator(), MOST_POINTS + 1)))
        if override.is_sweep_override()
        else 1
        for override in overrides
    }
    if math.prod(sizes.values()) > MOST_POINTS:
        raise SettingError(
            f"a sweep may have at most {MOST_POINTS:,} points; narrow {max(sizes, key=sizes.__getitem__)}"
        )
    return math.prod(sizes.values())


def _run_job(launch: Launch, overrides: Sequence[str], config: DictConfig) -> None:
    context = HydraConfig.get()
    grid = _parse(
        [*(f"{key}={value}" for key, value in (context.sweeper.params or {}).items()), *overrides]
    )
    swept = {
        key for key, last in {o.key_or_group: o for o in grid}.items() if last.is_sweep_override()
    }
    label = " ".join(
        _unescaped(item) for item in _parse(context.overrides.task) if item.key_or_group in swept
    )
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    for key in ("output_dir", "cases"):
        plain.pop(key, None)
    plain["study"] = context.runtime.choices["study"]
    launch.run_job(int(context.job.num), _count_points(grid), label, plain, make_console())


def _finish(launch: Launch) -> int:
    records, console = launch.records(), make_console()
    axes, causes = swept_axes(records), dict[str, list[str]]()
    launch.write_table()
    launch.draw(records, console)
    some_ran = any(record["status"] == "ok" for record in records)
    for record, row in zip(records, build_table(records), strict=True):
        if record["status"] != "ok":
            causes.setdefault(record["error"], []).append(describe(row, axes))
            if some_ran:
                launch.track(record, describe(row, axes), console)
    if some_ran:
        print_summary(console, records, launch.store.root)
    for cause, points in causes.items():
        where = (
            f" (at {points[0]}{f' and {len(points) - 1} more' if len(points) > 1 else ''})"
            if some_ran
            else ""
        )
        print(f"error: {cause}{where}", file=sys.stderr)
    return int(bool(causes))
