"""Versions, commit and hardware, stored beside every result."""

import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

PACKAGES = ("batchline", "torch", "triton", "numba", "numpy", "flash-attn")


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name or platform.processor() or platform.machine()}, {cores} cores"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Of the checkout, or of the git URL that pip installed from; never of a repository that merely encloses us."""
    checkout = Path(__file__).parents[3]
    try:
        if (checkout / "experiments/sweep.py").exists() and (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=checkout, capture_output=True, text=True, check=True
            ).stdout.strip()
        origin = json.loads(metadata.distribution("batchline").read_text("direct_url.json") or "{}")
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {
        package: _version(package) for package in PACKAGES
    }
    return {
        "versions": versions,
        "commit": _commit(),
        "host": processor_name(),
        "system": f"{platform.system()} {platform.machine()}",
    }
