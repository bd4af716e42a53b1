"""Runs one stage of gpu_suite.py, or one peer's turn in a stage."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from batchline.runtime.device import read_memory
from gpu_stages.engine import time_engine, time_ranks
from gpu_stages.engine_loads import VLLM, time_vllm
from gpu_stages.kernel_tests import run_tests
from gpu_stages.microbenchmarks import (
    LONE_PEERS,
    compile_flashinfer,
    run_microbenchmarks,
    time_lone_peer,
)
from gpu_stages.stage import Stage
from gpu_stages.tiles import tune_tiles
from harness.timing import measure_ceilings


class Capacity(NamedTuple):
    memory_bytes: int  # for bench/make_profile.py


def save_ceilings(stage: Stage) -> None:
    ceilings = measure_ceilings(stage.device, torch.bfloat16, toy=stage.rehearse)
    stage.save(ceilings, Capacity(memory_bytes=read_memory(stage.device).total))


STAGES = {
    "compile_flashinfer": compile_flashinfer,
    "tests": run_tests,
    "ceilings": save_ceilings,
    "microbenchmarks": run_microbenchmarks,
    "tiles": tune_tiles,
    "engine": time_engine,
    "ranks": time_ranks,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=list(STAGES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--deadline", type=float, required=True, help="seconds since the epoch")
    parser.add_argument("--peer", choices=[*LONE_PEERS, VLLM], help="only this peer's turn")
    arguments = parser.parse_args()
    stage = Stage(arguments.stage, arguments.folder, arguments.rehearse, arguments.deadline)
    if arguments.peer == VLLM:
        time_vllm(stage)
    elif arguments.peer:
        time_lone_peer(stage, arguments.peer)
    else:
        STAGES[arguments.stage](stage)
    return int(stage.failed)


if __name__ == "__main__":
    sys.exit(main())
