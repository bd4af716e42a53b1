"""Runs one problem on a user's kernel file."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.kernel_file import Declined, KernelFile
from batchline_kernels.verification.caches import Cache, same_bits
from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.problem import Problem
from batchline_kernels.verification.scenarios import check_case
from batchline_kernels.verification.tolerance import assert_matches


class Outcome(NamedTuple):
    verdict: Literal["right", "wrong", "declined"]
    reason: str = ""


class FileSubject:
    def __init__(self, file: KernelFile, device: str) -> None:
        self.file = file
        self.device = device
        self.backend = file.over(reference)

    def attempt(self, problem: Problem) -> Outcome:
        case = problem.build(self.device)
        try:
            check_case(self, problem, case)
        except Declined as declined:
            return Outcome("declined", declined.reason)
        except NotImplementedError as error:  # a scenario's own
            return Outcome("declined", str(error))
        except (Exception, SystemExit) as error:
            return Outcome("wrong", describe_error(error, self.file.path))
        return Outcome("right")

    def run(self, case: Case) -> Tensor:
        with self._watched():
            return _expect_tensor(case.call(self.backend))

    def verify(self, case: Case) -> Tensor:
        before = [argument.clone() for argument in case.arguments]
        lse = None
        if case.options.get("return_lse"):
            with self._watched():
                out, lse = map(_expect_tensor, case.run_with_lse(self.backend))
        else:
            out = self.run(case)
        if not all(map(same_bits, case.arguments, before)):
            raise AssertionError("it changed one of its inputs")
        assert_matches(case, out, lse)
        return out

    def verify_variant(self, case: Case, variant: Case) -> None:
        assert_matches(case, self.run(variant))

    def write(self, cache: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        with self._watched():
            cache.write(self.backend, k, v, slots)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_new_tensors_hold_nan())
            if self.file.can_interpret:  # any call may be the file's first to reach Triton
                from batchline_kernels.verification.tracer import trace_launches

                stack.enter_context(trace_launches())
            yield


def describe_error(error: BaseException, path: Path) -> str:
    """With the file's innermost line, if it was raised under one."""
    text = str(error).strip()
    if not isinstance(error, AssertionError) or not text:
        text = f"{type(error).__name__}: {text}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    return f"{text} ({path.name}, line {lines[-1]})" if lines else text


def _expect_tensor(result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise AssertionError(f"it returned {type(result).__name__}, where a tensor is due")
    return result


@contextmanager
def _new_tensors_hold_nan() -> Iterator[None]:
    """So an output that is never written shows. torch.empty does this in deterministic mode."""
    was_on = torch._C._get_deterministic_algorithms()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter also imports torch.compile's settings, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned_only)
