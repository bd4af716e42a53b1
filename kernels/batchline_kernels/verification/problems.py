"""A case as plain values, which can be printed, typed in again, drawn at random and shrunk."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch

from batchline_kernels.options import LATENT
from batchline_kernels.verification.caches import INVALID_BLOCK
from batchline_kernels.verification.cases import SHAPES, Case, make_case, make_parents

WRITE = "write_kv"
Settings = Mapping[str, Any]

MAX_KV_LEN = {"ragged_prefill": 200, "chunked_prefill": 600, "paged_decode": 1200, WRITE: 100}
QUANTISED = ("int8", "float8_e4m3fn")

MIN_SETTINGS = {"dim": 16, "block_size": 1, "window": 1, "lookahead": 0, "num_splits": 1}


@dataclass(frozen=True)
class Problem:
    """A recipe for a case, whose `settings` are keywords of `make_case` in JSON's types.

    So a dtype is its name, `alibi_slopes` is "heads" or "sequences", `parents` is a key of
    `cases.SHAPES`, and `sinks` and `host_kv_lens` are true. For `write_kv`, `kv_lens` are the
    tokens to write.
    """

    kernel: str
    kv_lens: list[int]
    q_lens: list[int] | None = None
    settings: Settings = field(default_factory=dict)
    scenario: str = "reference"  # what is done with the case: a key of scenarios.SCENARIOS

    def with_settings(self, settings: Settings) -> "Problem":
        return replace(self, settings=settings)

    def to_json(self) -> str:
        fields: dict[str, object] = {"kernel": self.kernel, "kv_lens": self.kv_lens}
        if self.q_lens is not None and self.kernel != "paged_decode" and self.kernel != WRITE:
            fields["q_lens"] = self.q_lens
        if self.scenario != "reference":
            fields["scenario"] = self.scenario
        return json.dumps(fields | dict(self.settings))

    @classmethod
    def from_json(cls, text: str) -> "Problem":
        fields = json.loads(text)
        if not isinstance(fields, dict) or not {"kernel", "kv_lens"} <= fields.keys():
            raise ValueError("a case is a JSON object with at least kernel and kv_lens")
        return cls(
            kernel=fields.pop("kernel"),
            kv_lens=fields.pop("kv_lens"),
            q_lens=fields.pop("q_lens", None),
            scenario=fields.pop("scenario", "reference"),
            settings=fields,
        )

    def build(self, device: str) -> Case:
        """Make the case. For `write_kv` it has whole prompts, and the cache to expect."""
        keywords = dict(self.settings)
        heads = keywords.get("heads", 4)
        generator = torch.Generator().manual_seed(keywords.get("seed", 0))
        for name in keywords.keys() & {"dtype", "kv_dtype"}:
            keywords[name] = getattr(torch, keywords[name])
        if "lookahead" in keywords:
            keywords["causal"] = False
        if per := keywords.get("alibi_slopes"):
            shape = (heads,) if per == "heads" else (len(self.kv_lens), heads)
            keywords["alibi_slopes"] = (torch.rand(shape, generator=generator) * 0.3).to(device)
        if keywords.get("sinks"):
            keywords["sinks"] = (torch.randn(heads, generator=generator) * 2).to(device)
        if keywords.get("host_kv_lens"):
            keywords["host_kv_lens"] = self.kv_lens
        if tree := keywords.get("parents"):
            q_lens = self.kv_lens if self.q_lens is None else self.q_lens
            keywords["parents"] = make_parents(tree, q_lens, keywords.get("seed", 0)).to(device)
        kernel = "chunked_prefill" if self.kernel == WRITE else self.kernel
        case = make_case(kernel, self.kv_lens, self.q_lens, device=device, **keywords)
        return _with_a_sliced_table(case) if keywords.get("strided") else case


def _with_a_sliced_table(case: Case) -> Case:
    if case.pages is None:
        return case
    wider = torch.nn.functional.pad(case.pages.block_table, (0, 3), value=INVALID_BLOCK)
    return replace(case, pages=case.pages._replace(block_table=wider[:, :-3]))


def any_problem(draw: Random, kernel: str, quantised: tuple[str, ...] = QUANTISED) -> Problem:
    """Draw a random problem. Hypothesis can stand in for `draw`, and then shrinks it."""
    kv_lens = [
        draw.randint(0, draw.choice([20, MAX_KV_LEN[kernel]])) for _ in range(draw.randint(0, 4))
    ]
    q_lens = [draw.randint(0, min(length + 3, 70)) for length in kv_lens]
    kv_heads = draw.randint(1, 3)
    settings: dict[str, object] = {
        "heads": kv_heads * draw.choice([1, 2, 3, 4, 5, 7, 8, 17]),
        "kv_heads": kv_heads,
        "dim": draw.choice([16, 32, 48, 64, 80, 96, 128, 256]),
        "seed": draw.randint(0, 2**16),
    }
    if kernel != "ragged_prefill":
        settings["block_size"] = draw.randint(1, 64) if _coin(draw) else draw.choice([16, 256, 300])
        if _coin(draw):
            settings["kv_dtype"] = draw.choice(quantised)
    if kernel != WRITE:
        if _coin(draw):
            settings["window"] = draw.randint(1, 300)
        if scale := draw.choice([None, 0.02, 0.3]):
            settings["scale"] = scale
    if _coin(draw):
        settings["dim"] = draw.randint(16, 256)
    settings["dtype"] = draw.choice(["float32", "float16", "bfloat16"])
    if _coin(draw):
        settings["strided"] = True
    if kernel == WRITE:
        return Problem(kernel, kv_lens, settings=settings)

    if _coin(draw):
        settings["softcap"] = draw.choice([1.0, 50.0])
    if _coin(draw):
        settings["causal"] = False
        if _coin(draw):
            settings["lookahead"] = draw.randint(0, 80)
    if slopes := draw.choice([None, "heads", "sequences"]):
        settings["alibi_slopes"] = slopes
    for flag in ("sinks", "return_lse"):
        if _coin(draw):
            settings[flag] = True
    if kernel == "paged_decode":
        splits: list[dict[str, object]] = [
            {},
            {"num_splits": 1},
            {"num_splits": 9},
            {"batch_invariant": True},
            {"host_kv_lens": True},
        ]
        settings |= draw.choice(splits)
    if kernel == "chunked_prefill" and "causal" not in settings and _coin(draw):
        settings["parents"] = draw.choice(list(SHAPES))
    return Problem(kernel, kv_lens, q_lens, settings)


def with_any_value_size(draw: Random, problem: Problem) -> Problem:
    """Give a problem a head of up to 512, or values of another size than its keys."""
    sizes = [(192, 128), (512, 512), (draw.randint(16, 512), draw.randint(16, 512))]
    dim, value_dim = draw.choice(sizes)
    return problem.with_settings({**problem.settings, "dim": dim, "value_dim": value_dim})


def any_latent_problem(draw: Random, quantised: tuple[str, ...] = QUANTISED) -> Problem:
    kv_lens = [draw.randint(0, draw.choice([20, 900])) for _ in range(draw.randint(0, 4))]
    dim, value_dim = draw.choice([(576, 512), (80, 64), (48, draw.randint(1, 48))])
    settings: dict[str, object] = {
        "heads": draw.choice([1, 5, 16, 32, 128]),
        "dim": dim,
        "value_dim": value_dim,
        "block_size": draw.choice([1, 16, 24, 64, 256]),
        "dtype": draw.choice(["float32", "float16", "bfloat16"]),
        "scale": draw.choice([0.02, 0.135]),
        "strided": _coin(draw),
        "seed": draw.randint(0, 2**16),
    }
    if _coin(draw):
        settings["kv_dtype"] = draw.choice(quantised)
    q_lens = [draw.randint(0, min(length + 1, 5)) for length in kv_lens] if _coin(draw) else None
    if q_lens and _coin(draw):
        settings["parents"] = draw.choice(list(SHAPES))
    return Problem(LATENT, kv_lens, q_lens, settings)


def _coin(draw: Random) -> bool:
    return draw.choice([False, True])


def shrink(problem: Problem, fails: Callable[[Problem], bool]) -> Problem:
    """Return a problem that still fails, and that no single step makes smaller.

    Only the "reference" scenario is shrunk: the others need their shapes, which are already small.
    """
    if problem.scenario != "reference":
        return problem
    tried = {problem.to_json()}
    while True:
        for smaller in _smaller(problem):
            if smaller.to_json() in tried:
                continue
            tried.add(smaller.to_json())
            if fails(smaller):
                problem = smaller
                break
        else:
            return problem


def _smaller(problem: Problem) -> Iterator[Problem]:
    yield from _fewer_sequences(problem)
    yield from _simpler_settings(problem)
    yield from _shorter_sequences(problem)


def _fewer_sequences(problem: Problem) -> Iterator[Problem]:
    count = len(problem.kv_lens)
    if count < 2:
        return
    alone = [[seq] for seq in range(count)]
    all_but_one = [[other for other in range(count) if other != seq] for seq in range(count)]
    for kept in alone + all_but_one:
        yield replace(
            problem,
            kv_lens=[problem.kv_lens[seq] for seq in kept],
            q_lens=problem.q_lens and [problem.q_lens[seq] for seq in kept],
        )


def _simpler_settings(problem: Problem) -> Iterator[Problem]:
    settings = dict(problem.settings)
    for name in problem.settings:
        if name not in ("heads", "kv_heads"):
            yield problem.with_settings({key: settings[key] for key in settings if key != name})
    heads = settings.get("heads", 4)
    kv_heads = settings.get("kv_heads", 2)
    for fewer, fewer_kv in ((1, 1), (2, 1), (2, 2), (heads // kv_heads, 1), (kv_heads, kv_heads)):
        if fewer + fewer_kv < heads + kv_heads:
            yield problem.with_settings(settings | {"heads": fewer, "kv_heads": fewer_kv})
    for name, minimum in MIN_SETTINGS.items():
        if name in settings:
            for value in _below(settings[name], minimum):
                yield problem.with_settings(settings | {name: value})


def _shorter_sequences(problem: Problem) -> Iterator[Problem]:
    q_lens = problem.q_lens if problem.kernel.endswith("prefill") else None
    for seq, kv_len in enumerate(problem.kv_lens):
        for length in _below(kv_len, minimum=1):
            yield replace(
                problem,
                kv_lens=_with(problem.kv_lens, seq, length),
                q_lens=q_lens and _with(q_lens, seq, min(q_lens[seq], length)),
            )
        if q_lens:
            for length in _below(q_lens[seq], minimum=1):
                yield replace(problem, q_lens=_with(q_lens, seq, length))


def _below(value: int, minimum: int) -> Iterator[int]:
    """Yield `minimum`, then halfway from there to `value`, and so on up to one below it."""
    gap = value - minimum
    while gap > 0:
        yield value - gap
        gap //= 2


def _with(values: list[int], index: int, value: int) -> list[int]:
    return [*values[:index], value, *values[index + 1 :]]
