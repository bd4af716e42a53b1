"""From a failing problem to one that still fails, and that no single step makes smaller."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from batchline_kernels.verification.problem import Problem

SMALLEST = {"dim": 16, "block_size": 1, "window": 1, "lookahead": 0, "num_splits": 1}


def shrink(problem: Problem, fails: Callable[[Problem], bool]) -> Problem:
    """Other scenarios than the reference's need their own shapes, which are already small."""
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
    for name, least in SMALLEST.items():
        if name in settings:
            for value in _below(settings[name], least):
                yield problem.with_settings(settings | {name: value})


def _shorter_sequences(problem: Problem) -> Iterator[Problem]:
    q_lens = problem.q_lens if problem.kernel.endswith("prefill") else None
    for seq, kv_len in enumerate(problem.kv_lens):
        for length in _below(kv_len, least=1):
            yield replace(
                problem,
                kv_lens=_with(problem.kv_lens, seq, length),
                q_lens=q_lens and _with(q_lens, seq, min(q_lens[seq], length)),
            )
        if q_lens:
            for length in _below(q_lens[seq], least=1):
                yield replace(problem, q_lens=_with(q_lens, seq, length))


def _below(value: int, least: int) -> Iterator[int]:
    """`least`, then halfway from there to `value`, and so on up to one below it."""
    gap = value - least
    while gap > 0:
        yield value - gap
        gap //= 2


def _with(values: list[int], index: int, value: int) -> list[int]:
    return [*values[:index], value, *values[index + 1 :]]
