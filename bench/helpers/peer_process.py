"""A peer's turn in a process of its own, so that its compiling or its crash costs only that."""

import subprocess
from importlib.util import find_spec
from typing import NamedTuple

import torch

from helpers.gpu_stage_file import Stage
from helpers.stage_command import stage_command


class Failure(NamedTuple):
    error: str


def run_alone(stage: Stage, name: str, package: str, share: float) -> Failure:
    """For a `share` of the time left. Returns the explanation for any rows that it left out."""
    if find_spec(package) is None:
        return Failure(f"Unavailable: {package} is not installed")
    torch.cuda.empty_cache()
    seconds = share * stage.seconds_left()
    command = stage_command(stage.name, stage.folder, stage.rehearse, seconds)
    try:
        status = subprocess.run([*command, "--peer", name], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return Failure(f"TimeoutExpired: its turn of {seconds:.0f} s ran out")
    return Failure(f"its process ended with status {status}")
