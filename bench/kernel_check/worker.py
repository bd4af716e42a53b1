"""Runs a user's kernel file in another process.

Triton has one mode per process, and a wrong kernel can crash its process or spoil a CUDA context.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from importlib.util import find_spec
from typing import Literal, TypeVar

from batchline_kernels.gpu.emulation import EMULATED_ARCHS, use_emulator
from batchline_kernels.kernel_file import Declined, KernelFile, KernelFileError
from batchline_kernels.verification.problems import Problem
from batchline_kernels.verification.survey import (
    FileSubject,
    Outcome,
    ScoreModSubject,
    describe_error,
)

Mode = str  # "cuda", "interpreter", "compile", or the architecture to emulate
Report = Literal["report_floor", "count_emulated", "report_compilation"]
ScoreModKind = Literal["PyTorch", "Triton", "Triton, with a twin"]
Answer = TypeVar("Answer")


class Worker:
    """Holds a kernel file in a process of one mode, which starts on the first call."""

    def __init__(self, path: str, mode: Mode, of_score_mod: bool = False) -> None:
        self.path = path
        self.mode = mode
        self.of_score_mod = of_score_mod  # it runs our kernels with that, and not the file's own
        self._pool: ProcessPoolExecutor | None = None

    def functions(self) -> list[str]:
        try:
            return self._call(_functions)
        except BrokenProcessPool:
            raise KernelFileError(f"{self.path} ended its process on import") from None

    def score_mod(self) -> ScoreModKind | None:
        return self._call(_score_mod)

    def uses_triton(self) -> bool:
        return self._call(_uses_triton)

    def attempt(self, problem: Problem) -> Outcome:
        outcome = self._outcome(FileSubject.attempt, problem)
        if outcome.verdict == "wrong" and self.mode == "cuda":
            self.close()  # after an illegal access, every later call would fail
        return outcome

    def compile(self, problem: Problem, arch: str) -> Outcome:
        return self._outcome(_compile, problem, arch)

    def evidence(self, report: Report, *arguments: object) -> list[str]:
        """Return the lines of a function of evidence.py, run on the file."""
        return self._call(_evidence, report, *arguments)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _outcome(self, task: Callable[..., Outcome], *arguments: object) -> Outcome:
        try:
            return self._call(task, *arguments)
        except BrokenProcessPool:
            self.close()
            return Outcome("wrong", "it crashed its process, as an access out of bounds can")

    def _call(self, task: Callable[..., Answer], *arguments: object) -> Answer:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        held = (self.path, self.mode, self.of_score_mod)
        return self._pool.submit(_in_worker, task, held, *arguments).result()


def _in_worker(
    task: Callable[..., Answer], held: tuple[str, Mode, bool], *arguments: object
) -> Answer:
    return task(_load(*held), *arguments)


@cache
def _load(path: str, mode: Mode, of_score_mod: bool) -> FileSubject:
    os.environ.pop("TRITON_INTERPRET", None)
    if mode in EMULATED_ARCHS and find_spec("triton"):
        use_emulator(mode)
    file = KernelFile(path, interpret=mode not in ("cuda", "compile"))
    kind = ScoreModSubject if of_score_mod else FileSubject
    return kind(file, device="cuda" if mode == "cuda" else "cpu")


def _functions(subject: FileSubject) -> list[str]:
    return subject.functions


def _score_mod(subject: FileSubject) -> ScoreModKind | None:
    file = subject.file
    if file.score_mod_is_triton:
        return "Triton, with a twin" if file.score_mod_reference else "Triton"
    return "PyTorch" if file.score_mod else None


def _uses_triton(subject: FileSubject) -> bool:
    return subject.file.uses_triton


# These import Triton, which must wait until the mode is set.


def _compile(subject: FileSubject, problem: Problem, arch: str) -> Outcome:
    from kernel_check.evidence import compile_problem

    try:
        binaries = compile_problem(subject.backend, problem, arch)
    except Declined as declined:
        return Outcome("declined", declined.reason)
    except Exception as error:
        return Outcome("wrong", describe_error(error, subject.file.path))
    return Outcome("right") if binaries else Outcome("declined", "it launches no Triton kernel")


def _evidence(subject: FileSubject, report: Report, *arguments: object) -> list[str]:
    from kernel_check import evidence

    return list(getattr(evidence, report)(subject.backend, *arguments))
