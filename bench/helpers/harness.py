"""Runs the microbenchmarks under pytest-benchmark."""

import statistics
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pytest
import torch

from helpers.contestants import CPU_PEERS, GPU_PEERS, Unavailable, prepare
from helpers.microbench import Stopwatch, check, measure_ceilings, rates, stream_source
from helpers.problems import Problem, problems

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
ROUNDS = 20 if ON_GPU else 7
Call = Callable[[], object]
Names = tuple[str, str, str]  # kernel, problem and contestant


def every_problem_and_contestant(kernel: str) -> pytest.MarkDecorator:
    names = ("batchline", *(GPU_PEERS if ON_GPU else CPU_PEERS))
    pairs = [
        pytest.param(p, name, id=f"{p.name}-{name}")
        for p in problems(kernel, "gpu" if ON_GPU else "cpu")
        for name in names
    ]
    return pytest.mark.parametrize(("problem", "contestant"), pairs)


class Harness:
    """A shared machine's speed drifts by the minute, so the two sides of each ratio are timed in turns."""

    def __init__(self) -> None:
        self.ceilings = measure_ceilings(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
        self.rows: list[dict[str, Any]] = []
        self._stopwatch = Stopwatch(DEVICE)
        self._stream = stream_source(DEVICE)
        self._build = lru_cache(1)(lambda problem: problem.build(device=str(DEVICE)))

    def attention(self, benchmark: Any, problem: Problem, name: str) -> None:
        case = self._build(problem)
        try:
            contestant = prepare(name, case)
            out = contestant.packed(contestant.run())
        except (Unavailable, RuntimeError) as error:
            if name == "batchline":
                raise
            pytest.skip(f"{name}: {error}")
        check(case, out)
        names, work = (case.kernel, problem.name, name), (case.useful_flops(), case.minimum_bytes())
        if name == "batchline":
            read_seconds = self.time(
                benchmark, names, contestant.run, *work, in_turns=self._stream.sum
            )
            row = benchmark.extra_info
            row["of_read_ceiling"] = 1e9 * row["gb_per_s"] * read_seconds / self._stream.nbytes
        else:
            ours = prepare("batchline", case).run
            benchmark.extra_info["batchline_ms"] = 1000 * self.time(
                benchmark, names, contestant.run, *work, ours
            )

    def time(
        self,
        benchmark: Any,
        names: Names,
        call: Call,
        flops: int,
        moved: int,
        in_turns: Call = lambda: None,
    ) -> float:
        """Adds a row for `call`. Returns the median seconds of `in_turns`, which runs before each round."""
        turns: list[float] = []
        benchmark.group = " ".join(names[:2])
        benchmark._timer = lambda: (
            self._stopwatch.total
        )  # pytest-benchmark has no public way to take device time
        benchmark.pedantic(
            lambda: self._stopwatch.time(call),
            setup=lambda: turns.append(self._stopwatch.time(in_turns)),
            rounds=ROUNDS,
            warmup_rounds=1,
        )
        row = dict(zip(("kernel", "problem", "contestant"), names, strict=True))
        spread = {"min_ms": 1000 * benchmark.stats["min"], "max_ms": 1000 * benchmark.stats["max"]}
        benchmark.extra_info.update(
            row | rates(flops, moved, benchmark.stats["median"], self.ceilings) | spread
        )
        self.rows.append(benchmark.extra_info)
        return statistics.median(turns[1:])
