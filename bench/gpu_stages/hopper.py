"""The Hopper prefill kernel's turn in the microbenchmarks: its checks, its times and its verdict.

It has a process of its own, so that a hang or a fault on the device costs only its turn.
"""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import torch

from batchline_kernels.gpu.interpreter import launched_kernels
from batchline_kernels.gpu.tuning_table import HopperVerdict
from batchline_kernels.verification.problems import Problem
from batchline_kernels.verification.tolerance import assert_matches
from gpu_stages.stage import Stage
from micro.fused import KernelCall
from micro.problems import Rank, by_importance
from micro.results import HOPPER, OURS, Results, load_measurements, measurement_entry
from micro.table import Microbenchmark, Prepare, Table

# What the timed problems leave out. These are small, so every output and LSE is compared.
CHECKS = {
    "window-sinks": Problem(
        "chunked_prefill",
        kv_lens=[2300, 0, 150],
        q_lens=[33, 2, 150],
        settings={"heads": 7, "dim": 128, "dtype": "bfloat16", "window": 1500, "sinks": True},
    ),
    "fp16-head64-not-causal": Problem(
        "ragged_prefill",
        kv_lens=[1000, 33],
        q_lens=[300, 33],
        settings={"heads": 4, "dim": 64, "dtype": "float16", "causal": False},
    ),
}


def hopper_rows(stage: Stage) -> Iterator[Microbenchmark]:
    """List the checks, and then the prefills that the portable kernels have been timed on."""
    for name, problem in list(CHECKS.items())[: 1 if stage.rehearse else None]:
        build = partial(_prepare_check, problem, str(stage.device))
        yield Microbenchmark(problem.kernel, f"check-{name}", [HOPPER], build)
    table = Table(stage.size, with_hopper=True)
    timed = [
        problem._replace(options=problem.options | {"dtype": torch.bfloat16})
        for problem in by_importance(stage.size)
        if problem.kernel.endswith("prefill") and problem.rank <= Rank.HARD
    ]
    for each in timed[: 1 if stage.rehearse else None]:
        yield table.attention(each, peers=())._replace(implementations=[HOPPER])


def judge_hopper(stage: Stage) -> HopperVerdict:
    """Judge the saved rows. It is right only if every row was reached, and passed its check."""
    planned = [row.entry(HOPPER) for row in hopper_rows(stage)]
    passed = {measurement_entry(row) for row in stage.rows() if "error" not in row}
    results = Results(load_measurements(stage.path))
    speedups = [speedup for entry in planned if (speedup := results.speedup(entry, OURS))]
    return HopperVerdict(
        right=passed.issuperset(planned),
        speedup=geometric_mean(speedups) if speedups and not stage.rehearse else 0.0,
    )


def _prepare_check(problem: Problem, device: str) -> Prepare:
    from batchline_kernels import hopper

    case = problem.with_settings({**problem.settings, "kv_heads": 1}).build(device)

    def check() -> None:
        with launched_kernels() as launched:
            assert_matches(case, *case.run_with_lse(hopper))
        assert "hopper_prefill_kernel" in launched, "the call went to a portable kernel"

    run = partial(case.run_with_lse, hopper)
    return lambda _: KernelCall(run, check, case.minimum_bytes(), case.useful_flops())
