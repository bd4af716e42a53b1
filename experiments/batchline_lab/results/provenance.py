"""Versions, commit and hardware, stored beside every result."""

import json
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError, check_output
from typing import TypedDict

PACKAGES = ("batchline", "torch", "triton", "numba", "numpy", "flash-attn")


class Provenance(TypedDict):
    versions: dict[str, str | None]
    commit: str | None
    host: str
    system: str


def provenance() -> Provenance:
    versions = {package: _version(package) for package in PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "commit": _commit(),
        "host": processor_name(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def processor_name() -> str:
    return f"{processor_model()}, {len(usable_cores())} cores"


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def processor_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def _commit() -> str | None:
    """Return the commit of the checkout or of pip's git URL, never of an enclosing repository."""
    checkout = Path(__file__).parents[3]
    try:
        if (checkout / "experiments/sweep.py").exists() and (checkout / ".git").exists():
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return check_output(describe, cwd=checkout, stderr=DEVNULL).decode().strip()
        origin = metadata.distribution("batchline").read_text("direct_url.json") or "{}"
    except (OSError, CalledProcessError, metadata.PackageNotFoundError):
        return None
    commit: str | None = json.loads(origin).get("vcs_info", {}).get("commit_id")
    return commit
