"""The sweep command: it calls Hydra, and turns what goes wrong into a message and a status."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from batchline.checks import SettingError
from batchline.runtime.ranks.torchrun import follow_unless_first
from batchline_lab.sweep.arguments import Arguments, quoted, split_arguments
from batchline_lab.sweep.grid import GridRefused, MeasureGrid, current_job
from batchline_lab.sweep.launch import Launch, open_launch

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
USER_ERRORS = (SettingError, GridRefused, HydraException, OmegaConfBaseException)


def config_dir() -> Path:
    here = Path(__file__).resolve()
    in_a_wheel = here.with_name("conf")
    return in_a_wheel if in_a_wheel.is_dir() else here.parents[2] / "conf"


def main() -> int:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the message is ours to print
    arguments = sys.argv[1:]
    try:
        if any(argument.partition("=")[0] in INFORMATION_FLAGS for argument in arguments):
            _call_hydra(lambda _: None, arguments)
            return 0
        follow_unless_first()
        return _sweep(split_arguments(arguments))
    except USER_ERRORS as error:
        print(f"error: {_explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _sweep(arguments: Arguments) -> int:
    folder = shlex.quote(str(arguments.output_dir))
    resume = f"Finished points are kept: run the same command with output_dir={folder} to resume."
    with open_launch(arguments.output_dir, arguments.launcher) as launch:
        try:
            _run_jobs(launch, arguments)
            failures = launch.finish()
        except KeyboardInterrupt:
            _keep_what_finished(launch)
            print(f"\nInterrupted. {resume}", file=sys.stderr)
            return 130
        except USER_ERRORS:
            _keep_what_finished(launch)
            raise
        except Exception as error:  # a worker died, or the disk is full
            _keep_what_finished(launch)
            print(f"error: the sweep stopped: {type(error).__name__}: {error}", file=sys.stderr)
            print(resume, file=sys.stderr)
            return 1
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _keep_what_finished(launch: Launch) -> None:
    with suppress(OSError, KeyboardInterrupt):  # the points themselves are already saved
        launch.write_table_so_far()


def _run_jobs(launch: Launch, arguments: Arguments) -> None:
    def run_job(config: DictConfig) -> None:
        launch.run_job(current_job(config))

    folder = str(launch.folder).replace("${", r"\${")  # not an interpolation
    _call_hydra(
        run_job,
        [
            "--multirun",
            *arguments.overrides,
            f"hydra.sweep.dir={quoted(folder)}",
            f"+hydra.callbacks.grid._target_={MeasureGrid.__module__}.{MeasureGrid.__name__}",
            *arguments.flags,
        ],
    )


def _call_hydra(task: Callable[[DictConfig], None], arguments: Sequence[str]) -> None:
    command = hydra.main(str(config_dir()), "config", version_base="1.3")(task)
    original = sys.argv
    sys.argv = [original[0], *arguments]  # Hydra takes them from nowhere else
    try:
        command()
    finally:
        sys.argv = original


def _explain(error: BaseException) -> str:
    message = re.split(r"\n+(?:Config search path|See https)", str(error))[0].strip()
    if unknown := re.match(r"Could not override '(.*)'\.", message):
        key = unknown[1]
        group = key.rpartition(".")[0]
        hint = f"; it needs `{group}` to be another option, or is misspelt" if group else ""
        return f"{key} is not a setting{hint}. --help lists the settings."
    if override := getattr(error, "override", None):
        advice = "Quote a value with special characters: key=\"'a value'\""
        return f"cannot read {override!r}: {message}. {advice}"
    return message
