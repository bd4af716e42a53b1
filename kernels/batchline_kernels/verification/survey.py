"""Takes one function of a user's file through the options, the known faults and random cases."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import batchline_kernels
from batchline_kernels import reference
from batchline_kernels.kernel_file import Declined, KernelFile
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.caches import Cache, same_bits
from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.known_faults import known_faults
from batchline_kernels.verification.problems import QUANTISED, WRITE, Problem, Settings, any_problem
from batchline_kernels.verification.scenarios import check_problem
from batchline_kernels.verification.tolerance import assert_matches

# A function that declines make_case's defaults is checked on the first of these that it takes.
BASES: tuple[list[Settings], ...] = (
    [{}, {"heads": 2, "kv_heads": 2}, {"heads": 8, "kv_heads": 2}],
    [{}, {"block_size": 32}, {"block_size": 64}, {"block_size": 256}, {"block_size": 1}],
    [{}, {"dim": 64}, {"dim": 128}],
    [{}, {"dtype": "float16"}, {"dtype": "bfloat16"}],
)
# Each is tried alone, with a value that changes the result wherever one can.
LAYOUTS: list[Settings] = [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"strided": True}]
BLOCK_SIZES = (2, 4, 8, 32, 64, 128, 256)
OPTIONS: list[Settings] = [
    {"scale": 0.3},
    {"window": 7},
    {"causal": False},
    {"lookahead": 2},
    {"softcap": 1.0},
    {"alibi_slopes": "heads"},
    {"alibi_slopes": "sequences"},
    {"sinks": True},
    {"return_lse": True},
]
CHUNK_OPTIONS: list[Settings] = [{"parents": "binary"}]
DECODE_OPTIONS: list[Settings] = [{"num_splits": 2}, {"host_kv_lens": True}]
LONG = {"ragged_prefill": 520, "chunked_prefill": 2100, "paged_decode": 4200, WRITE: 300}
SHOWN_WITH_VALUES = ("dtype", "kv_dtype", "dim", "block_size")


class Outcome(NamedTuple):
    verdict: Literal["right", "wrong", "declined"]
    reason: str = ""
    error: float | None = None  # of an approximate file, relative to the exact result


Attempt = Callable[[Problem], Outcome]


class FileSubject:
    """Runs one problem at a time on a user's kernel file."""

    def __init__(self, file: KernelFile, device: str) -> None:
        self.file = file
        self.device = device
        self.backend = file.over(reference)
        self.functions = list(file.functions)
        self.approximate = file.approximate
        self._errors: list[float] = []

    def attempt(self, problem: Problem) -> Outcome:
        case = problem.build(self.device)
        self._errors = []
        try:
            check_problem(self, problem, case)
        except Declined as declined:
            return Outcome("declined", declined.reason)
        except NotImplementedError as error:  # a scenario's own
            return Outcome("declined", str(error))
        except (Exception, SystemExit) as error:
            return Outcome("wrong", describe_error(error, self.file.path))
        is_typical = problem.scenario == "reference"  # the others plant extreme values
        return Outcome("right", error=max(self._errors, default=None) if is_typical else None)

    def run(self, case: Case) -> Tensor:
        return self._to_judge(case, self._output(case))

    def verify(self, case: Case) -> Tensor:
        before = [argument.clone() for argument in case.arguments]
        lse = None
        if case.options.get("return_lse"):
            with self._watched():
                out, lse = map(_expect_tensor, case.run_with_lse(self.backend))
        else:
            out = self._output(case)
        if not all(map(same_bits, case.arguments, before)):
            raise AssertionError("it changed one of its inputs")
        if not self.approximate:
            assert_matches(case, out, lse)
        elif lse is not None and (lse.isnan() | lse.isposinf()).any():
            raise AssertionError("its LSE is not finite, or was not all written")
        return self._to_judge(case, out)

    def verify_variant(self, case: Case, variant: Case) -> None:
        if self.approximate:
            self._to_judge(case, self._output(variant))
        else:
            assert_matches(case, self._output(variant))

    def write(self, cache: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        with self._watched():
            cache.write(self.backend, k, v, slots)
        if self.approximate:  # the reference's values replace its own, and stray writes remain
            stored = _stored(cache, slots)
            cache.write(reference, k, v, slots)
            self._note_error(stored, exact=torch.cat([k, v], dim=-1)[slots >= 0].float())

    def _output(self, case: Case) -> Tensor:
        with self._watched():
            return _expect_tensor(case.call(self.backend))

    def _to_judge(self, case: Case, out: Tensor) -> Tensor:
        """Return the output, or the exact one in place of an approximate file's."""
        if not self.approximate:
            return out
        exact = case.run(reference)
        self._note_error(out, exact)
        return out if case.options.get("batch_invariant") else exact  # that still binds it

    def _note_error(self, out: Tensor, exact: Tensor) -> None:
        if out.shape != exact.shape or out.dtype != exact.dtype:
            raise AssertionError(
                f"output is {out.dtype} {out.shape}, not {exact.dtype} {exact.shape}"
            )
        _expect_finite(out)
        if size := exact.double().norm():
            self._errors.append(float((out.double() - exact.double()).norm() / size))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Fill new tensors with NaN, and trace Triton's interpreter if the file may run in it."""
        with _new_tensors_hold_nan(), self.file.watching_for_triton(), ExitStack() as stack:
            if self.file.can_interpret:  # any call may be the file's first to reach Triton
                from batchline_kernels.verification.tracer import trace_launches

                stack.enter_context(trace_launches())
            yield


class ScoreModSubject(FileSubject):
    """Runs our attention with a file's score_mod: in Triton if it is, and else the reference."""

    def __init__(self, file: KernelFile, device: str) -> None:
        super().__init__(file, device)
        ours = batchline_kernels if file.score_mod_is_triton else reference
        self.functions = list(KERNELS)
        self.backend = ModuleType(f"{file.path}'s score_mod")
        for name in KERNELS:
            setattr(self.backend, name, partial(getattr(ours, name), score_mod=file.score_mod))

    def verify(self, case: Case) -> Tensor:
        out = self._output(case)
        _expect_finite(out)
        if self.file.score_mod_is_triton and (twin := self.file.score_mod_reference):
            assert_matches(replace(case, options=case.options | {"score_mod": twin}), out)
        return out


def _expect_finite(out: Tensor) -> None:
    if not out.isfinite().all():
        raise AssertionError("its output is not finite, or was not all written")


def _stored(cache: Cache, slots: Tensor) -> Tensor:
    """Return the key and the value in each slot that is not skipped, side by side."""
    slots = slots[slots >= 0].long()
    place = (slots // cache.k.shape[1], slots % cache.k.shape[1])
    halves = [
        codes[place].float() * (1 if scales is None else scales[place][..., None])
        for codes, scales in ((cache.k, cache.k_scale), (cache.v, cache.v_scale))
    ]
    return torch.cat(halves, dim=-1)


def describe_error(error: BaseException, path: Path) -> str:
    """Describe an error, with the innermost line of the user's file in its traceback."""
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
    """Make torch.empty give NaN, as deterministic mode does, so that unwritten outputs show."""
    was_on = torch._C._get_deterministic_algorithms()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter also imports torch.compile's settings, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned_only)


class Wrong(Exception):
    """A function gave a wrong result, or raised, on a problem."""

    def __init__(self, stage: str, problem: Problem, reason: str) -> None:
        super().__init__(stage, problem, reason)
        self.stage = stage
        self.problem = problem
        self.reason = reason


class Survey:
    """Checks one function, small cases first. `run` raises `Wrong` at the first failure."""

    def __init__(self, kernel: str, attempt: Attempt, quantised: tuple[str, ...] = QUANTISED):
        self.kernel = kernel
        self.base: Settings | None = None  # stays None if the function declines everything
        self.right: Counter[str] = Counter()  # by stage
        self.not_covered: defaultdict[str, list[str]] = defaultdict(list)  # by reason
        self._attempt = attempt
        self._quantised = quantised
        self._whole_prompts_only = False
        self._outcomes: dict[str, Outcome] = {}

    @property
    def errors(self) -> list[float]:
        """Return an approximate function's relative error on each case."""
        return [each.error for each in self._outcomes.values() if each.error is not None]

    def run(self, random_cases: int, seed: int = 0) -> None:
        self.base = base = self._find_base()
        if base is None:
            return
        for settings in self._single_settings():
            self._takes(base, settings)
        if self.kernel == "ragged_prefill":
            unequal = replace(self._probe(base), q_lens=[9, 5])
            self._whole_prompts_only = not self._check("reference", unequal, name="cu_seqlens_k")
        for name, problem in self._named_problems():
            self._check("known faults", problem.with_settings({**base, **problem.settings}), name)
        draw = Random(seed)
        for _ in range(random_cases):
            problem = any_problem(draw, self.kernel, self._quantised)
            if not self._check("random cases", problem):
                fitted = self._fitted(base, problem)
                self._check("random cases", fitted, name="some random cases")

    def _find_base(self) -> Settings | None:
        for parts in product(*BASES):
            base = {name: value for part in parts for name, value in part.items()}
            if self._check("reference", self._probe(base), None if base else "the default case"):
                return base
        return None

    def _probe(self, settings: Settings) -> Problem:
        """Return a small problem with two sequences, the first of which has several blocks."""
        length = max(40, settings.get("block_size", 0) + 5)
        q_lens = [9, 5] if self.kernel == "chunked_prefill" else None
        return Problem(self.kernel, [length, 5], q_lens, settings)

    def _single_settings(self) -> Iterator[Settings]:
        yield from LAYOUTS
        yield from ({"dim": dim} for dim in (64, 128))
        if self.kernel != "ragged_prefill":
            yield from ({"block_size": size} for size in BLOCK_SIZES)
            yield from ({"kv_dtype": name} for name in self._quantised)
        if self.kernel != WRITE:
            yield from OPTIONS
        if self.kernel == "chunked_prefill":
            yield from CHUNK_OPTIONS
        if self.kernel == "paged_decode":
            yield from DECODE_OPTIONS

    def _named_problems(self) -> Iterator[tuple[str, Problem]]:
        for fault in known_faults():
            if fault.problem.kernel == self.kernel:
                yield fault
        q_lens = [3] if self.kernel == "chunked_prefill" else None
        yield "a long sequence", Problem(self.kernel, [LONG[self.kernel]], q_lens)
        if self.kernel == "paged_decode":
            invariant = Problem(self.kernel, [700, 40], settings={"batch_invariant": True})
            yield "batch_invariant", replace(invariant, scenario="alone_and_together")

    def _fitted(self, base: Settings, problem: Problem) -> Problem:
        """Drop the settings that the function declines, so that the rest are still combined."""
        settings = dict(problem.settings)
        kept = {**base, "seed": settings.pop("seed")}
        heads = {name: settings.pop(name) for name in ("heads", "kv_heads")}
        for part in (heads, *({name: value} for name, value in settings.items())):
            if self._takes(base, part):
                kept |= part
        return problem.with_settings(kept)

    def _takes(self, base: Settings, settings: Settings) -> bool:
        return self._check("reference", self._probe({**base, **settings}), _label(settings))

    def _check(self, stage: str, problem: Problem, name: str | None = None) -> bool:
        """Return False if the problem is declined, and then list `name` as not covered."""
        if self._whole_prompts_only and problem.scenario == "reference":
            problem = replace(problem, q_lens=None)
        key = problem.to_json()
        if key not in self._outcomes:
            self._outcomes[key] = self._attempt(problem)
            self.right[stage] += self._outcomes[key].verdict == "right"
        verdict, reason, _ = self._outcomes[key]
        if verdict == "wrong":
            raise Wrong(f"{stage}: {name}" if name else stage, problem, reason)
        if verdict == "declined" and name and name not in self.not_covered[reason]:
            self.not_covered[reason].append(name)
        return verdict == "right"


def _label(settings: Settings) -> str:
    if "heads" in settings:
        return f"{settings['heads']}:{settings['kv_heads']} heads"
    ((name, value),) = settings.items()
    return f"{name}={value}" if name in SHOWN_WITH_VALUES else name
