"""The stages of check_kernel.py, and what each prints."""

import shlex
import textwrap
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from batchline_kernels.verification.problem import WRITE, Problem, Settings
from batchline_kernels.verification.random_problems import QUANTISED
from batchline_kernels.verification.shrinking import shrink
from batchline_kernels.verification.survey import Attempt, Survey, Wrong
from helpers.file_worker import Worker

SHRINK_SECONDS = 60
SIGNATURE = "its signature lacks "
TRAFFIC_SHAPE = {"heads": 4, "kv_heads": 1, "dim": 128, "dtype": "float16"}
COMPILED_SHAPE = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": "bfloat16"}
AWKWARD_SHAPES: list[Settings] = [
    {"heads": 32, "kv_heads": 1, "block_size": 1, "dim": 64},
    {"heads": 5, "kv_heads": 1, "block_size": 24, "dim": 80},
    {"heads": 7, "kv_heads": 1, "block_size": 48, "dim": 96},
    {"heads": 3, "kv_heads": 1, "block_size": 16, "dim": 16},
]


class FileCheck(NamedTuple):
    command: Sequence[str]  # that checks the file, without options

    def survey(self, worker: Worker, kernel: str, cases: int, seed: int) -> Survey | None:
        """None if the function is wrong, or nothing was checked."""
        lacks_fp8 = worker.mode == "cuda" and torch.cuda.get_device_capability() < (8, 9)
        survey = Survey(kernel, worker.attempt, ("int8",) if lacks_fp8 else QUANTISED)
        try:
            survey.run(cases, seed)
        except Wrong as wrong:
            self._explain(wrong, worker.attempt, ["--device", worker.mode])
            return None
        if survey.base is None:
            print(f"{kernel}: FAILED. Nothing was checked, because it declines every case")
            _print_indented(survey.not_covered)
            return None
        counts = ", ".join(f"{count} {stage}" for stage, count in survey.right.items())
        print(f"{kernel}: right on {survey.right.total()} cases on {worker.mode} ({counts})")
        _print_indented(_not_covered(survey))
        return survey

    def traffic(self, worker: Worker, survey: Survey, scale: int) -> None:
        kv_lens, q_lens = {
            "ragged_prefill": ([512 * scale], None),
            "chunked_prefill": ([2048 * scale], [64]),
            "paged_decode": ([128 * scale] * 7 + [4096 * scale], None),
            WRITE: ([64 * scale], None),
        }[survey.kernel]
        settings = _first_taken(worker.attempt, survey, TRAFFIC_SHAPE)
        problem = Problem(survey.kernel, kv_lens, q_lens, settings)
        print(f"{survey.kernel}: counted in the interpreter, not timed, on {problem.to_json()}")
        _print_indented(worker.count_traffic(problem))

    def compiles(self, worker: Worker, survey: Survey, arch: str) -> bool:
        attempt = partial(worker.compile, arch=arch)
        settings = _first_taken(attempt, survey, COMPILED_SHAPE)
        q_lens = [40, 70] if survey.kernel == "chunked_prefill" else None
        main = Problem(survey.kernel, [1100, 70], q_lens, settings)
        dtype = {"dtype": settings.get("dtype", "float32")}
        for problem in (main, *(main.with_settings({**dtype, **each}) for each in AWKWARD_SHAPES)):
            verdict, reason = attempt(problem)
            if verdict == "wrong":
                wrong = Wrong(f"compiling for {arch}", problem, reason)
                self._explain(wrong, attempt, ["--compile", "--arch", arch])
                return False
            if verdict == "declined" and problem is main:
                print(f"{survey.kernel}: compiling for {arch} is not covered: {reason}")
                return True
        print(f"{survey.kernel}: compiler evidence for {arch}, on {main.to_json()}")
        _print_indented(worker.report_compilation(main, arch))
        return True

    def _explain(self, wrong: Wrong, attempt: Attempt, flags: list[str]) -> None:
        print(f"{wrong.problem.kernel}: FAILED in {wrong.stage}", flush=True)
        reasons = {wrong.problem.to_json(): wrong.reason}
        deadline = time.monotonic() + SHRINK_SECONDS

        def fails(problem: Problem) -> bool:
            if time.monotonic() > deadline:
                return False
            verdict, reasons[problem.to_json()] = attempt(problem)
            return verdict == "wrong"

        smallest = shrink(wrong.problem, fails).to_json()
        print(f"  smallest failing case: {smallest}")
        print(textwrap.indent(reasons[smallest], "  "))
        print(f"  run it again: {shlex.join([*self.command, *flags, '--case', smallest])}")


def _first_taken(attempt: Attempt, survey: Survey, usual: Settings) -> Settings:
    """The usual shape, or else the one that the function was checked on."""
    base = survey.base or {}
    for settings in (usual, {**usual, **base}):
        if attempt(Problem(survey.kernel, [20], settings=settings)).verdict != "declined":
            return settings
    return base


def _not_covered(survey: Survey) -> Iterable[str]:
    lacking: dict[str, None] = {}
    for reason, names in survey.not_covered.items():
        if reason.startswith(SIGNATURE):
            lacking |= dict.fromkeys(names)
        else:
            yield _wrapped(f"not covered ({reason}): {'; '.join(names)}")
    if lacking:
        yield _wrapped(f"not covered (its signature lacks the keyword): {'; '.join(lacking)}")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, width=110, subsequent_indent="    ")


def _print_indented(lines: Iterable[str]) -> None:
    for line in lines:
        print(textwrap.indent(line, "  "), flush=True)
