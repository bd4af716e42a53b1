"""The command line: paths are taken as plain text, and the rest is left to Hydra."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.types import Quote, QuotedString

from batchline.checks import SettingError

GROUPS = ("model", "workload", "hardware", "study")


class Arguments(NamedTuple):
    output_dir: Path  # needed before Hydra starts
    overrides: list[str]
    flags: list[str]

    @property
    def launcher(self) -> str:
        typed = dict(override.partition("=")[::2] for override in self.overrides)
        return typed.get("hydra/launcher", "basic")


def split_arguments(arguments: Sequence[str]) -> Arguments:
    output_dir = ""
    overrides = []
    flags = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument.startswith("output_dir="):
            output_dir = value
        elif argument.startswith("-") or not (equals or argument.startswith("~")):
            flags.append(argument)
        elif _removes_a_group(key, value):
            group = key.lstrip("~")
            raise SettingError(f"{group} must name one of its options: --help lists them")
        elif _names_a_file(key) and os.path.exists(os.path.expanduser(value)):
            overrides.append(f"{key}={quoted(value)}")
        else:
            overrides.append(argument)
    return Arguments(_output_path(output_dir), overrides, flags)


def _names_a_file(key: str) -> bool:
    return key.endswith(".path") or key == "backend"


def _removes_a_group(key: str, value: str) -> bool:
    is_null = not value or "null" in value.lower().split(",")
    return key.lstrip("~") in GROUPS and (is_null or key.startswith("~"))


def quoted(path: str) -> str:
    """Hydra's grammar refuses a bare name such as `trace (1).csv`."""
    return QuotedString(path, Quote.single).with_quotes()


def _output_path(text: str) -> Path:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted:
        text = text[1:-1]
    if text in ("null", ""):
        text = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    return Path(text).expanduser().resolve()
