"""Checks a file of your own kernels, as ours are checked. Exits 0 when they are right."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import torch

from batchline_kernels.gpu.emulation import EMULATE_VARIABLE, EMULATED_ARCHS, emulated_arch
from batchline_kernels.kernel_file import KernelFileError
from batchline_kernels.verification.problems import Problem
from batchline_kernels.verification.scenarios import SCENARIOS
from harness.workloads import integer_from
from kernel_check.stages import FileCheck, Runner
from kernel_check.worker import Worker

ARCHS = ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942")  # offline.GPUS, which imports Triton
Workers = Callable[[str], Worker]  # by mode


def check_all(options: argparse.Namespace, runners: list[Runner], workers: Workers) -> bool:
    first = runners[0].worker
    check = FileCheck([sys.executable, str(Path(__file__).resolve()), first.path])
    kernels = first.functions()
    first.attempt(Problem(kernels[0], kv_lens=[3]))  # only a launch shows that a file uses Triton
    if first.uses_triton() and not options.interpret:
        print("Each form of a kernel compiles first, so this takes minutes.", file=sys.stderr)
    for runner in runners:
        surveys = [check.survey(runner, kernel, options.cases, options.seed) for kernel in kernels]
        if not all(surveys):
            return False
        if not first.uses_triton():
            print("No Triton kernel: bounds, races, traffic and compilation are not covered.")
            return True

    right = True
    for survey in filter(None, surveys):
        between = "programs" if options.interpret else "threads or programs"
        print(f"{survey.kernel}: no access out of bounds, and no race between {between}")
        for mode in dict.fromkeys(["interpreter", *_cpu_modes(options)]):
            right &= check.counts(workers(mode), survey, options.scale)
        for arch in options.arch:
            right &= check.compiles(workers("compile"), survey, arch)
    return right


def check_one(options: argparse.Namespace, runners: list[Runner], workers: Workers) -> bool:
    problem = options.case
    worker = workers("compile") if options.compile else runners[0].worker
    if problem.kernel not in worker.functions():
        raise KernelFileError(f"{worker.path} does not define {problem.kernel}")
    if options.compile:
        outcomes = [worker.compile(problem, arch) for arch in options.arch]
    else:
        outcomes = [runner.attempt(problem) for runner in runners]
    for verdict, reason, error in outcomes:
        if error is not None:
            reason = f"approximate, with a relative error of {error:.3g}, which is not judged"
        print(f"{problem.kernel}: {verdict} on {problem.to_json()}\n{reason}".strip())
    return all(outcome.verdict == "right" for outcome in outcomes)


def _cpu_modes(options: argparse.Namespace) -> list[str]:
    if options.interpret:
        return ["interpreter"]
    return [arch for arch in options.arch if arch in EMULATED_ARCHS] or ["sm_90"]


def _case(text: str) -> Problem:
    try:
        problem = Problem.from_json(text)
        if problem.scenario not in SCENARIOS:
            raise ValueError(f"scenario must be one of {', '.join(SCENARIOS)}")
        problem.build("cpu")
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return problem


def _parse() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="defines any of the four kernel functions")
    parser.add_argument(
        "--cases", type=integer_from(0), default=25, help="random ones for each function"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random cases")
    parser.add_argument(
        "--scale", type=integer_from(1), default=1, help="multiplies the traffic count's lengths"
    )
    parser.add_argument(
        "--arch",
        nargs="+",
        choices=ARCHS,
        default=[emulated_arch() or "sm_90"],
        help="to compile for, and of sm_80 and sm_90 also to emulate",
    )
    parser.add_argument(
        "--interpret",
        action="store_true",
        help="use Triton's interpreter for the emulator: it is quicker, and finds less",
    )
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
    os.environ.pop(EMULATE_VARIABLE, None)  # each worker has its own mode
    # A GPU shows no race and few stray accesses, so its cases run on the CPU too.
    modes = ["cuda"] * (options.device == "cuda") + _cpu_modes(options)
    try:
        with ExitStack() as started:
            workers = cache(lambda mode: started.enter_context(closing(Worker(path, mode))))
            runners = [Runner(workers(mode), workers("interpreter")) for mode in modes]
            right = (check_one if options.case else check_all)(options, runners, workers)
    except KernelFileError as error:
        print(f"error: {error}\nNothing was checked.", file=sys.stderr)
        return 2
    print("PASSED" if right else "FAILED")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
