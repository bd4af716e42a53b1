"""The stages of gpu_suite.py, each of which runs in a process of its own."""

import sys
import time
from pathlib import Path


def stage_command(stage: str, folder: Path, rehearse: bool, seconds: float) -> list[str]:
    command = [sys.executable, "-m", "gpu_stages", stage, str(folder)]
    command += ["--deadline", str(time.time() + seconds)]
    if rehearse:
        command.append("--rehearse")
    return command
