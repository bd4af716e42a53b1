"""Everything that needs a GPU, in under nine minutes, from an uninstalled checkout and with no network.

Each stage is its own process with a time limit, and saves after every measurement. A failure, a crash or a
time-out costs only the rest of that stage.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / name) for name in ("kernels", "engine", "bench")]
# Seconds. Time that a stage leaves unused goes to the next.
STAGES = {"tests": 130, "ceilings": 20, "microbenchmarks": 130, "tiles": 120, "engine": 125}


def run_stage(stage: str, out: Path, rehearse: bool, seconds: float) -> str:
    command = [
        sys.executable,
        "-m",
        "helpers.gpu_stages",
        stage,
        str(out),
        *["--rehearse"] * rehearse,
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(SOURCES),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    else:
        environment.pop("TRITON_INTERPRET", None)
    with (out / "log.txt").open("a") as log:
        print(f"== {stage}", file=log, flush=True)
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return "ok" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the stage and its workers
                process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for at most 8 files")
    parser.add_argument(
        "--rehearse", action="store_true", help="every stage at toy size on the CPU; not timings"
    )
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    options = parser.parse_args()
    deadline, out = time.monotonic(), options.out.resolve()

    import torch
    import triton

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here; --rehearse runs the suite on the CPU")
    out.mkdir(parents=True, exist_ok=True)
    stages: dict[str, dict[str, object]] = {}
    summary = {
        "format_version": 1,
        "device": "CPU rehearsal: no figure here is a timing"
        if options.rehearse
        else torch.cuda.get_device_name(),
        "versions": {
            "python": sys.version.split()[0],
            "torch": torch.__version__,
            "triton": triton.__version__,
        },
        "stages": stages,
    }
    for stage in (name for name in STAGES if name in options.stages):
        start, deadline = (
            time.monotonic(),
            deadline
            + STAGES[stage] * sum(STAGES.values()) / sum(map(STAGES.__getitem__, options.stages)),
        )
        status = run_stage(stage, out, options.rehearse, deadline - start)
        stages[stage] = {"status": status, "seconds": round(time.monotonic() - start)}
        (out / "summary.json").write_text(json.dumps(summary, indent=1))
        print(f"{stage}: {status}", flush=True)
    print(
        *(
            line
            for line in (out / "log.txt").read_text(errors="replace").splitlines()
            if line.startswith("target: ")
        ),
        sep="\n",
    )
    return int(any(stage["status"] != "ok" for stage in stages.values()))


if __name__ == "__main__":
    sys.exit(main())
