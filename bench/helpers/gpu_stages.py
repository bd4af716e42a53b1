"""Runs one stage of gpu_suite.py, which gives each its own process."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

import batchline_kernels
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import Case
from helpers.contestants import GPU_PEERS, ours, prepare
from helpers.gpu_engine_stage import time_engine
from helpers.gpu_stage_file import Stage
from helpers.gpu_tile_stage import tune_tiles
from helpers.measurements import OURS, Entry, Measurement, Rates, rates
from helpers.microbench import Ceilings, measure_ceilings
from helpers.problems import WRITES, checked_write, problems
from helpers.spot_check import check
from helpers.targets import judge

KERNEL_TESTS = (
    "tests/kernels/test_ragged_prefill.py",
    "tests/kernels/test_chunked_prefill.py",
    "tests/kernels/test_paged_decode.py",
    "tests/kernels/gpu/test_triton_attention.py",
    "tests/kernels/gpu/test_triton_cache_write.py",
    "tests/kernels/gpu/test_triton_casts.py",
    "tests/kernels/verification/test_kernel_faults.py",
    "tests/kernels/gpu/test_flash_api.py",
    "tests/kernels/test_kernel_properties.py",
)
SLOW_TO_COMPILE = "flex_attention"  # so it comes last, and on one problem per kernel


def run_tests(stage: Stage) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    selection = "not cpu"
    if stage.rehearse:
        selection += " and float16 and mixed_lengths"
    elif find_spec("xdist"):  # compiling takes most of the time, so deal it out over the cores
        command += ["-n", str(min(12, os.cpu_count() or 1))]
    command += ["-k", selection, *KERNEL_TESTS]
    result = subprocess.run(command, env=os.environ | {"BATCHLINE_CASES": "10"})
    stage.failed = result.returncode != 0


def save_ceilings(stage: Stage) -> None:
    stage.save(measure_ceilings(stage.device, torch.bfloat16, toy=stage.rehearse))


def run_microbenchmarks(stage: Stage) -> None:
    ceilings = _ceilings(stage)
    peers = [name for name in GPU_PEERS if name != SLOW_TO_COMPILE]
    measurements = _race(stage, [OURS, *peers], ceilings, most_problems=None)
    _time_writes(stage, ceilings)
    if not stage.rehearse:
        for verdict in judge(measurements, on_gpu=True):
            print(f"target: {verdict}")
    _race(stage, [SLOW_TO_COMPILE], ceilings, most_problems=1)


def _ceilings(stage: Stage) -> Ceilings:
    """Those of the ceilings stage, if it has run."""
    saved = stage.folder / "ceilings.json"
    if saved.exists():
        return Ceilings(**json.loads(saved.read_text())["rows"][0])
    return measure_ceilings(stage.device, torch.bfloat16, toy=stage.rehearse)


def _race(
    stage: Stage,
    names: Sequence[str],
    ceilings: Ceilings,
    most_problems: int | None,
) -> list[Measurement]:
    measurements = []
    for kernel in KERNELS:
        for problem in problems(kernel, stage.size)[:most_problems]:
            case = problem.build(device=str(stage.device))
            for name in names:
                entry = Entry(kernel, problem.name, name)
                with stage.measuring(entry, required=name == OURS) as keep:
                    found = _time_attention(stage, name, case, ceilings)
                    keep(found)
                    measurements.append(Measurement(entry, found))
    return measurements


def _time_attention(stage: Stage, name: str, case: Case, ceilings: Ceilings) -> Rates:
    # Ours is Triton here even on a CPU, where a rehearsal interprets it.
    contestant = ours(case, batchline_kernels) if name == OURS else prepare(name, case)
    check(case, contestant.output())
    seconds = stage.time(contestant.run)
    return rates(case.useful_flops(), case.minimum_bytes(), seconds, ceilings)


def _time_writes(stage: Stage, ceilings: Ceilings) -> None:
    for write in WRITES[:2] if stage.rehearse else WRITES:
        entry = Entry("write_kv", f"{write.tokens}-{write.kv_dtype}", OURS)
        with stage.measuring(entry, required=True) as keep:
            checked = checked_write(batchline_kernels, write, stage.device)
            keep(rates(0, checked.moved_bytes, stage.time(checked.run), ceilings))


STAGES = {
    "tests": run_tests,
    "ceilings": save_ceilings,
    "microbenchmarks": run_microbenchmarks,
    "tiles": tune_tiles,
    "engine": time_engine,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=list(STAGES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    stage = Stage(arguments.stage, arguments.folder, arguments.rehearse)
    STAGES[arguments.stage](stage)
    return int(stage.failed)


if __name__ == "__main__":
    sys.exit(main())
