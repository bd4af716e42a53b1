"""Everything that needs a GPU, in under nine minutes, with no installation and no network.

Each stage is its own process with a time limit, and saves after every measurement. A failure, a
crash or a time-out costs only the rest of that stage.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal, TypedDict

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / name) for name in ("kernels", "engine", "bench")]
# Seconds. Time that a stage leaves unused goes to the next.
STAGES = {"tests": 130, "ceilings": 20, "microbenchmarks": 130, "tiles": 120, "engine": 125}

Status = Literal["ok", "failed", "timed out"]


class Outcome(TypedDict):
    status: Status
    seconds: int


class Summary(TypedDict):
    """The content of summary.json."""

    format_version: int
    device: str
    versions: dict[str, str]
    stages: dict[str, Outcome]


def run_stage(stage: str, out: Path, rehearse: bool, seconds: float) -> Status:
    command = [sys.executable, "-m", "helpers.gpu_stages", stage, str(out)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(SOURCES),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if rehearse:
        command.append("--rehearse")
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    else:
        environment.pop("TRITON_INTERPRET", None)
    with (out / "log.txt").open("a") as log:
        print(f"== {stage}", file=log, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            return "ok" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the stage and its workers
                process.wait()


def time_limits(chosen: list[str]) -> dict[str, float]:
    """The chosen stages in the suite's order, with the time of the others shared out among them."""
    shares = {stage: seconds for stage, seconds in STAGES.items() if stage in chosen}
    stretch = sum(STAGES.values()) / sum(shares.values())
    return {stage: seconds * stretch for stage, seconds in shares.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for at most 8 files")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="every stage at toy size on the CPU; not timings",
    )
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    options = parser.parse_args()
    deadline = time.monotonic()  # the imports below count against the first stage
    out = options.out.resolve()

    import torch
    import triton

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here; --rehearse runs the suite on the CPU")
    out.mkdir(parents=True, exist_ok=True)
    if options.rehearse:
        device = "CPU rehearsal: no figure here is a timing"
    else:
        device = torch.cuda.get_device_name()
    versions = {
        "python": sys.version.split()[0],
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    summary = Summary(format_version=1, device=device, versions=versions, stages={})

    for stage, seconds in time_limits(options.stages).items():
        start = time.monotonic()
        deadline += seconds
        status = run_stage(stage, out, options.rehearse, seconds=deadline - start)
        summary["stages"][stage] = Outcome(status=status, seconds=round(time.monotonic() - start))
        (out / "summary.json").write_text(json.dumps(summary, indent=1))
        print(f"{stage}: {status}", flush=True)

    for line in (out / "log.txt").read_text(errors="replace").splitlines():
        if line.startswith("target: "):
            print(line)
    return int(any(outcome["status"] != "ok" for outcome in summary["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
