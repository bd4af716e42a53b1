"""Bytes that attention loads in one engine step, with and without `cascade`. Not a timing.

The scheduler's prefix cache shares the blocks, and the executor runs the step on the Triton
kernels, in the interpreter. The prompts are scheduled but not computed: the cache holds noise.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

os.environ["TRITON_INTERPRET"] = "1"

import torch

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.runtime.backends.triton_backend import TritonBackend
from batchline.runtime.executor import ModelExecutor
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import Plan
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches
from batchline_lab.simulation.executor import zero_tokens
from harness.findings import Finding, report
from harness.models import NARROW, model_folder
from harness.workloads import integer_from
from micro.problems import Sharers, shared_case

GROUP = 4
HEAD_SIZE = 128
BLOCK_SIZE = 16
TARGET_BATCH = Sharers(seqs=32, shared=2048, own=128)
TARGET = 10
ATTENTION_KERNELS = (
    "plan_splits_kernel",
    "paged_decode_kernel",
    "chunked_prefill_kernel",
    "merge_splits_kernel",
    "merge_cascade_kernel",
)


class Step(NamedTuple):
    loaded: int  # bytes, by attention
    logprobs: torch.Tensor  # of each sequence's best token


def one_layer(batch: Sharers, kv_heads: int, cascade: bool) -> ModelExecutor:
    config = EngineConfig(
        block_size=BLOCK_SIZE,
        num_blocks=(batch.shared + (batch.seqs + 1) * (batch.own + 2 * BLOCK_SIZE)) // BLOCK_SIZE,
        chunk_size=None,
        max_num_seqs=batch.seqs,
        prefix_caching=True,
        random_weights=True,
        cascade=cascade,
    )
    heads = {"num_attention_heads": GROUP * kv_heads, "num_key_value_heads": kv_heads}
    with model_folder(NARROW | heads | {"num_hidden_layers": 1}) as folder:
        backend = TritonBackend(config, torch.device("cpu"), torch.float16)
        return ModelExecutor(folder, config, backend)


def first_decode(executor: ModelExecutor, batch: Sharers) -> Plan:
    """Plan the step in which every sequence has `own` keys after the shared ones."""
    scheduler = make_scheduler(executor.config, executor.num_blocks, executor.max_model_len)
    shared = [0] * batch.shared
    scheduler.add(Request(-1, [*shared, 0], SamplingParams(max_tokens=1)))
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
    steps = count()
    for newcomers in (0, batch.seqs):
        for seq in range(newcomers):
            scheduler.add(Request(seq, shared + [1 + seq] * (batch.own - 1), params))
        now = next(steps)
        plan = scheduler.plan(now)
        scheduler.commit(plan, zero_tokens(plan), now)
    plan = scheduler.plan(next(steps))
    assert [span.end for span in plan.spans] == [batch.shared + batch.own] * batch.seqs
    return plan


def trace_step(batch: Sharers, kv_heads: int, cascade: bool) -> Step:
    executor = one_layer(batch, kv_heads, cascade)
    generator = torch.Generator().manual_seed(0)
    (attention,) = executor.model.layers
    for tensor in attention.cache:
        if tensor is not None:
            tensor.normal_(generator=generator)
    with trace_launches(checks=False) as trace:
        results = executor.submit(first_decode(executor, batch)).result().results

    launches = [each for each in trace.launches if each.kernel in ATTENTION_KERNELS]
    loaded = sum(work.loaded for each in launches for work in each.programs.values())
    if any(each.kernel == "merge_cascade_kernel" for each in launches):
        loaded += batch.seqs * GROUP * kv_heads * HEAD_SIZE * 2  # PyTorch gathers the queries
    return Step(loaded, torch.tensor([max(each.logprobs[0].values()) for each in results]))


def findings(batch: Sharers, kv_heads: int) -> Iterator[Finding]:
    plain = trace_step(batch, kv_heads, cascade=False)
    cascade = trace_step(batch, kv_heads, cascade=True)
    yield Finding(
        name=f"{batch.seqs} x ({batch.shared} shared + {batch.own}): bytes loaded, plain / cascade",
        value=plain.loaded / cascade.loaded,
        least=TARGET if batch == TARGET_BATCH else None,
        key="cascade.bytes",
    )
    yield Finding(
        name="largest difference in a sampled token's log-probability",
        value=(plain.logprobs - cascade.logprobs).abs().max().item(),
        most=0.01,
        key="cascade.logprobs",
    )
    case = shared_case([batch], heads=GROUP, kv_heads=1, dim=HEAD_SIZE, dtype=torch.float16)
    errors = assert_matches(case.plain, case.prepared_in_triton()())
    yield Finding(
        name="attention's error / plain PyTorch's, within the tolerance rule",
        value=errors.kernel / errors.pytorch,
        key="cascade.error",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seqs", type=integer_from(2), default=TARGET_BATCH.seqs)
    parser.add_argument("--shared", type=integer_from(BLOCK_SIZE), default=TARGET_BATCH.shared)
    parser.add_argument("--own", type=integer_from(2), default=TARGET_BATCH.own)
    parser.add_argument(
        "--kv-heads", type=integer_from(1), default=8, help=f"each has {GROUP} query heads"
    )
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    batch = Sharers(options.seqs, options.shared, options.own)
    return report(findings(batch, options.kv_heads), options.csv)


if __name__ == "__main__":
    sys.exit(main())
