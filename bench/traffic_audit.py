"""Bytes and FLOPs per program, counted in Triton's interpreter with an H100's tiles. Not a timing."""

import argparse
import heapq
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import torch

import batchline_kernels
from batchline_kernels.verification.cases import KERNELS, Case, heavy_tailed_lengths, make_case
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import Trace, trace_launches
from helpers.findings import Finding, report

SMS = 132


def audit(
    kernel: str,
    kv_lens: list[int],
    q_lens: list[int] | None = None,
    kv_heads: int = 1,
    **options: Any,
) -> tuple[Case, Trace]:
    """4:1 GQA at head size 128. KV heads share no data, so one is enough for a ratio of traffic."""
    shape: dict[str, Any] = {
        "heads": 4 * kv_heads,
        "kv_heads": kv_heads,
        "dim": 128,
        "dtype": torch.float16,
    } | options
    case = make_case(kernel, kv_lens, q_lens, **shape)
    with trace_launches(checks=False) as trace:
        out = case.run(batchline_kernels)
    assert_matches(case, out)
    return case, trace


def balance(trace: Trace) -> float:
    """Perfect time over the time taken when each program, in launch order, goes to the first free SM.

    A program costs the bytes it moves, and the merge starts when the last split ends.
    """
    makespan = 0
    for launch in trace.launches:
        free_at = [0] * SMS
        for _, work in sorted(launch.programs.items()):
            heapq.heapreplace(free_at, free_at[0] + work.loaded + work.stored)
        makespan += max(free_at)
    return (trace.total("loaded") + trace.total("stored")) / SMS / makespan


def decode_findings(quick: bool) -> Iterator[Finding]:
    case, trace = audit("paged_decode", [1000, 777, 2049], num_splits=1)
    yield Finding(
        "decode, unsplit: bytes loaded / minimum",
        trace.total("loaded") / case.minimum_bytes(),
        most=1.05,
    )
    batches = {
        "one 32k sequence": [32768],
        "64 heavy-tailed sequences": heavy_tailed_lengths(64, 1024),
    }
    for name, lengths in ({"one 4k sequence": [4096]} if quick else batches).items():
        case, trace = audit(
            "paged_decode", lengths, kv_heads=1 if quick else 8, host_kv_lens=lengths
        )
        moved = (trace.total("loaded") + trace.total("stored")) / case.minimum_bytes()
        yield Finding(f"decode, split, {name}: bytes moved / minimum", moved, most=1.15)
        if not quick:
            yield Finding(
                f"decode, split, {name}: balance on {SMS} SMs", balance(trace), least=0.85
            )


def prefill_findings(quick: bool) -> Iterator[Finding]:
    for length in (1025,) if quick else (1000, 1024, 1025, 4096):
        case, trace = audit("ragged_prefill", [length])
        yield Finding(
            f"causal prefill of {length}: FLOPs / useful",
            trace.total("flops") / case.useful_flops(),
            most=1.10,
        )
    case, trace = audit("chunked_prefill", [1024 + 128], [128])
    yield Finding(
        "128-token chunk over 1k: useful FLOP per byte loaded",
        case.useful_flops() / trace.total("loaded"),
        least=80,
    )


def window_findings() -> Iterator[Finding]:
    for kernel in KERNELS:
        short, long = (audit(kernel, [context], [128], window=256)[1] for context in (1024, 8192))
        growth = max(long.total(counter) / short.total(counter) for counter in ("loaded", "flops"))
        yield Finding(f"{kernel}, window 256: work at 8k context / at 1k", growth, most=1.05)


def compilation_finding() -> Finding:
    """Counted in another process, because this one has the interpreter on."""
    count = subprocess.check_output(
        [sys.executable, str(Path(__file__).parent / "helpers/count_compilations.py")]
    )
    return Finding("1,000 mixed engine steps: distinct compilations", int(count), most=20)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the large cases")
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    arguments = parser.parse_args()
    findings = [
        *decode_findings(arguments.quick),
        *prefill_findings(arguments.quick),
        *window_findings(),
    ]
    findings.append(compilation_finding())
    return report(findings, arguments.csv)


if __name__ == "__main__":
    sys.exit(main())
