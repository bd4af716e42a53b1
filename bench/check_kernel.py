"""Checks a file of your own kernels, as ours are checked. Exits 0 when they are right."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from batchline_kernels.kernel_file import KernelFileError
from batchline_kernels.verification.problem import Problem
from batchline_kernels.verification.scenarios import SCENARIOS
from helpers.file_check import FileCheck
from helpers.file_worker import Worker

ARCHS = ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942")  # offline.GPUS, which imports Triton


def check_all(options: argparse.Namespace, worker: Worker) -> bool:
    check = FileCheck([sys.executable, str(Path(__file__).resolve()), worker.path])
    surveys = [
        check.survey(worker, kernel, options.cases, options.seed) for kernel in worker.functions()
    ]
    if all(surveys) and not worker.uses_triton():
        print("No Triton kernel: bounds, races, traffic and compilation are not covered.")
    if not (all(surveys) and worker.uses_triton()):
        return all(surveys)

    with (
        closing(worker if worker.mode == "cpu" else Worker(worker.path, "cpu")) as interpreter,
        closing(Worker(worker.path, "compile")) as compiler,
    ):
        if interpreter is not worker:  # only the interpreter shows addresses
            surveys = [
                check.survey(interpreter, kernel, options.cases, options.seed)
                for kernel in worker.functions()
            ]
        right = all(surveys)
        for survey in filter(None, surveys):
            print(f"{survey.kernel}: no access out of bounds, and no race between programs")
            check.traffic(interpreter, survey, options.scale)
            for arch in options.arch:
                right &= check.compiles(compiler, survey, arch)
    return right


def check_one(options: argparse.Namespace, worker: Worker) -> bool:
    problem = options.case
    if problem.kernel not in worker.functions():
        raise KernelFileError(f"{worker.path} does not define {problem.kernel}")
    if options.compile:
        outcomes = [worker.compile(problem, arch) for arch in options.arch]
    else:
        outcomes = [worker.attempt(problem)]
    for verdict, reason in outcomes:
        print(f"{problem.kernel}: {verdict} on {problem.to_json()}\n{reason}".strip())
    return all(outcome.verdict == "right" for outcome in outcomes)


def _case(text: str) -> Problem:
    try:
        problem = Problem.from_json(text)
        if problem.scenario not in SCENARIOS:
            raise ValueError(f"scenario must be one of {', '.join(SCENARIOS)}")
        problem.build("cpu")
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return problem


def _integer_from(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _parse() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="defines any of the four kernel functions")
    parser.add_argument(
        "--cases", type=_integer_from(0), default=25, help="random ones for each function"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random cases")
    parser.add_argument(
        "--scale", type=_integer_from(1), default=1, help="multiplies the traffic count's lengths"
    )
    parser.add_argument("--arch", nargs="+", choices=ARCHS, default=["sm_90"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--case", type=_case, help="run only this one, as a failure prints it")
    parser.add_argument("--compile", action="store_true", help="compile --case, and run nothing")
    options = parser.parse_args()
    if options.compile and not options.case:
        parser.error("--compile needs --case")
    if options.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a CUDA GPU, and none is available")
    return options


def main() -> int:
    options = _parse()
    path = str(options.file.expanduser().resolve())
    try:
        with closing(Worker(path, "compile" if options.compile else options.device)) as worker:
            right = (check_one if options.case else check_all)(options, worker)
    except KernelFileError as error:
        print(f"error: {error}\nNothing was checked.", file=sys.stderr)
        return 2
    print("PASSED" if right else "FAILED")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
