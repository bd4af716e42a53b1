"""The stages of check_kernel.py, and what each prints."""

import json
import shlex
import statistics
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from batchline_kernels.gpu.emulation import EMULATED_ARCHS
from batchline_kernels.gpu.interpreter import FALSE_HINT
from batchline_kernels.kernel_file import Declined, KernelFileError
from batchline_kernels.verification.emulator.ptx import Unsupported
from batchline_kernels.verification.problems import QUANTISED, WRITE, Problem, Settings, shrink
from batchline_kernels.verification.survey import Attempt, Outcome, Survey, Wrong
from harness.batches import Batch, parse_batch
from kernel_check.published import flash_attention_3
from kernel_check.worker import Worker

SHRINK_SECONDS = 60
PROGRESS_SECONDS = 10
SIGNATURE = "its signature lacks "
TRAFFIC_SHAPE: Settings = {"heads": 4, "kv_heads": 1, "dim": 128, "dtype": "float16"}
COMPILED_SHAPE: Settings = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": "bfloat16"}
AWKWARD_SHAPES: list[Settings] = [
    {"heads": 32, "kv_heads": 1, "block_size": 1, "dim": 64},
    {"heads": 5, "kv_heads": 1, "block_size": 24, "dim": 80},
    {"heads": 7, "kv_heads": 1, "block_size": 48, "dim": 96},
    {"heads": 3, "kv_heads": 1, "block_size": 16, "dim": 16},
]
SCORE_MOD_LENGTHS = {
    "ragged_prefill": ([200, 1, 40], None),
    "chunked_prefill": ([300, 70], [40, 70]),
    "paged_decode": ([1100, 0, 70], None),
}
SCORE_MOD_SHAPES: list[Settings] = [{}, {"heads": 6, "dim": 64, "dtype": "bfloat16"}]
SCORE_MOD_FINDINGS = {
    "PyTorch": "the reference is finite with it. Our Triton kernels need a triton.jit function",
    "Triton": "our kernels are finite with it. Add a score_mod_reference to compare their values",
    "Triton, with a twin": "our kernels with it match the reference with score_mod_reference",
}
# Each is large enough to fill an H100. The first has a published time of FlashAttention-3.
FLOOR_BATCHES = {
    "ragged_prefill": ["4096"],
    "chunked_prefill": ["4096", "512/8192"],
    "paged_decode": ["16x8192", "63x512+8192"],
    WRITE: ["8192"],
}


class Runner:
    """Runs cases in one place, and says how far it has got."""

    def __init__(self, worker: Worker, interpreter: Worker) -> None:
        self.worker = worker
        self._interpreter = interpreter
        self._cases = 0
        self._start = self._last_report = time.monotonic()

    @property
    def place(self) -> str:
        places = {"cuda": "on the GPU", "interpreter": "in the interpreter"}
        if self.worker.mode != "cuda" and not self.worker.uses_triton():
            return "on the CPU"
        return places.get(self.worker.mode, f"in the {self.worker.mode} emulator")

    @property
    def flags(self) -> list[str]:
        """Return the flags of check_kernel.py that run a case here."""
        mode = self.worker.mode
        part = ["--score-mod"] * self.worker.of_score_mod
        if mode == "cuda":
            return [*part, "--device", mode]
        where = ["--interpret"] if mode == "interpreter" else ["--arch", mode]
        return [*part, "--device", "cpu", *where]

    def attempt(self, problem: Problem) -> Outcome:
        self._report_progress(problem)
        outcome = self.worker.attempt(problem)
        if outcome.verdict == "right" and self._is_emulating():
            # A false hint is a fault even where this compilation happens not to rely on it.
            # Only the interpreter sees hints, and whatever else it cannot run is no fault.
            with suppress(KernelFileError):
                interpreted = self._interpreter.attempt(problem)
                if interpreted.reason.startswith(FALSE_HINT):
                    return interpreted
        return outcome

    def _is_emulating(self) -> bool:
        return self.worker.mode in EMULATED_ARCHS and self.worker.uses_triton()

    def _report_progress(self, problem: Problem) -> None:
        self._cases += 1
        now = time.monotonic()
        if now - self._last_report >= PROGRESS_SECONDS:
            self._last_report = now
            line = f"  {now - self._start:.0f} s, case {self._cases}: {problem.to_json()}"
            print(
                textwrap.shorten(line, width=100, placeholder=" ..."), file=sys.stderr, flush=True
            )


class FileCheck(NamedTuple):
    command: Sequence[str]  # that checks the file, without options

    def survey(self, runner: Runner, kernel: str, cases: int, seed: int) -> Survey | None:
        """Run a function's cases. Return None if it is wrong, or if nothing was checked."""
        mode = runner.worker.mode
        lacks_fp8 = (
            torch.cuda.get_device_capability() < (8, 9) if mode == "cuda" else mode == "sm_80"
        )
        survey = Survey(kernel, runner.attempt, ("int8",) if lacks_fp8 else QUANTISED)
        try:
            survey.run(cases, seed)
        except Wrong as wrong:
            self._explain(wrong, runner.attempt, runner.flags)
            return None
        if survey.base is None:
            print(f"{kernel}: FAILED. Nothing was checked, because it declines every case")
            _print_indented(survey.not_covered)
            return None
        counts = ", ".join(f"{count} {stage}" for stage, count in survey.right.items())
        verdict = "approximate, and finite" if survey.errors else "right"
        print(f"{kernel}: {verdict} on {survey.right.total()} cases {runner.place} ({counts})")
        if errors := survey.errors:
            print(
                f"  relative error on random inputs, not judged: "
                f"median {statistics.median(errors):.3g}, worst {max(errors):.3g}"
            )
        _print_indented(_not_covered(survey))
        return survey

    def score_mod(self, runner: Runner) -> bool:
        """Run our attention with the file's score_mod. Return False at the first fault."""
        for kernel, (kv_lens, q_lens) in SCORE_MOD_LENGTHS.items():
            for settings in SCORE_MOD_SHAPES:
                problem = Problem(kernel, kv_lens, q_lens, settings)
                if (outcome := runner.attempt(problem)).verdict != "right":
                    wrong = Wrong("our kernel, with your score_mod", problem, outcome.reason)
                    self._explain(wrong, runner.attempt, runner.flags)
                    return False
        kind = runner.worker.score_mod()
        assert kind is not None
        cases = len(SCORE_MOD_LENGTHS) * len(SCORE_MOD_SHAPES)
        print(f"score_mod: on {cases} cases {runner.place}, {SCORE_MOD_FINDINGS[kind]}")
        return True

    def counts(self, worker: Worker, survey: Survey, scale: int) -> bool:
        """Print the emulator's counts. Return False if they show a fault."""
        kv_lens, q_lens = {
            "ragged_prefill": ([512 * scale], None),
            "chunked_prefill": ([2048 * scale], [64]),
            "paged_decode": ([128 * scale] * 7 + [4096 * scale], None),
            WRITE: ([64 * scale], None),
        }[survey.kernel]
        place = f"in the {worker.mode} emulator"
        try:
            settings = _first_taken(worker.attempt, survey, TRAFFIC_SHAPE)
            problem = Problem(survey.kernel, kv_lens, q_lens, settings)
            lines = worker.evidence("count_emulated", problem)
        except Exception as error:
            print(f"{survey.kernel}: FAILED while counting {place}\n  {error}")
            return False
        print(f"{survey.kernel}: counted {place}, not timed, on {problem.to_json()}")
        _print_indented(lines)
        return True

    def compiles(self, worker: Worker, survey: Survey, arch: str) -> bool:
        attempt = partial(worker.compile, arch=arch)
        settings = _first_taken(attempt, survey, COMPILED_SHAPE)
        q_lens = [40, 70] if survey.kernel == "chunked_prefill" else None
        main = Problem(survey.kernel, [1100, 70], q_lens, settings)
        dtype = {"dtype": settings.get("dtype", "float32")}
        awkward = [] if worker.of_score_mod else AWKWARD_SHAPES  # ours compile at those
        for problem in (main, *(main.with_settings({**dtype, **each}) for each in awkward)):
            verdict, reason, _ = attempt(problem)
            if verdict == "wrong":
                wrong = Wrong(f"compiling for {arch}", problem, reason)
                self._explain(
                    wrong,
                    attempt,
                    [*["--score-mod"] * worker.of_score_mod, "--compile", "--arch", arch],
                )
                return False
            if verdict == "declined" and problem is main:
                print(f"{survey.kernel}: compiling for {arch} is not covered: {reason}")
                return True
        print(f"{survey.kernel}: compiler evidence for {arch}, on {main.to_json()}")
        _print_indented(worker.evidence("report_compilation", main, arch))
        return True

    def _explain(self, wrong: Wrong, attempt: Attempt, flags: list[str]) -> None:
        print(f"{wrong.problem.kernel}: FAILED in {wrong.stage}", flush=True)
        reasons = {wrong.problem.to_json(): wrong.reason}
        deadline = time.monotonic() + SHRINK_SECONDS

        def fails(problem: Problem) -> bool:
            if time.monotonic() > deadline:
                return False
            verdict, reasons[problem.to_json()], _ = attempt(problem)
            return verdict == "wrong"

        smallest = shrink(wrong.problem, fails).to_json()
        print(f"  smallest failing case: {smallest}")
        print(textwrap.indent(reasons[smallest], "  "))
        print(f"  run it again: {shlex.join([*self.command, *flags, '--case', smallest])}")


class FloorCheck(NamedTuple):
    batches: Sequence[Batch]  # as typed; if there is none, each kernel has its own
    shape: Settings  # as typed
    scale: int
    data: Path

    def run(self, worker: Worker, survey: Survey) -> list[Outcome]:
        """Print a function's floor on each batch that is for it."""
        batches = [batch for batch in self.batches if survey.kernel in batch.kernels]
        if not self.batches:
            batches = [parse_batch(text) for text in FLOOR_BATCHES[survey.kernel]]
        return [self._report(worker, survey, batch) for batch in batches]

    def _report(self, worker: Worker, survey: Survey, batch: Batch) -> Outcome:
        kv_lens, q_lens = ([self.scale * each for each in lens] for lens in batch[1:])
        settings = {**COMPILED_SHAPE, **self.shape}
        if survey.base:  # it declined the defaults, and may decline these
            settings = {**_first_taken(worker.attempt, survey, settings), **self.shape}
        problem = Problem(survey.kernel, kv_lens, q_lens, settings)
        scaled = f", {self.scale} times as long" * (self.scale > 1)
        title = f"{survey.kernel}: a floor on an H100's time for {batch.text}{scaled}"
        try:
            _require_memory(problem)
            lines = worker.evidence("report_floor", problem)
        except (Declined, Unsupported, MemoryError) as error:
            print(f"{title} is not covered: {error}")
            return Outcome("declined")
        except Exception as error:
            print(f"{title}: FAILED while counting\n  {type(error).__name__}: {error}")
            return Outcome("wrong")
        print(f"{title}, counted and not timed, with {json.dumps(settings)}")
        if survey.kernel != WRITE:
            lines.append(f"FlashAttention-3: {flash_attention_3(problem, self.data)}")
        _print_indented(lines)
        return Outcome("right")


def _require_memory(problem: Problem) -> None:
    shape = {**COMPILED_SHAPE, **problem.settings}
    is_decode = problem.kernel == "paged_decode"
    queries = len(problem.kv_lens) if is_decode else sum(problem.q_lens or problem.kv_lens)
    vectors = queries * shape["heads"] + 2 * sum(problem.kv_lens) * shape["kv_heads"]
    needed = 8 * vectors * shape["dim"]  # as drawn in float32, as narrowed, and as cached
    if needed > (free := psutil.virtual_memory().available):
        raise MemoryError(f"its inputs need about {needed / 1e9:.0f} GB, of {free / 1e9:.0f} free")


def _first_taken(attempt: Attempt, survey: Survey, usual: Settings) -> Settings:
    """Return the usual shape if the function takes it, or else the one that it was checked on."""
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
