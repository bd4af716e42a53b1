"""What a step on the Triton path costs the host. Needs no GPU.

Operations are counted on the "meta" device. Times are measured on this CPU. They include Triton's
dispatch of kernels compiled for an H100, and leave out its native launcher and the driver.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)  # the interpreter has a dispatch of its own

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import torch
import triton

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.engine import Engine, Executed, VirtualClock
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.batch import BatchBuilder
from batchline.runtime.executor import ModelExecutor
from batchline.runtime.sampling.sampler import sample
from batchline.runtime.stream import Routing
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import Plan, synthetic_span
from batchline_kernels.gpu.attention import launch
from batchline_kernels.gpu.tiles import Target
from batchline_kernels.layer_reference import Rotation
from batchline_kernels.verification.offline import GPUS, AbsentDriver
from batchline_lab.simulation.executor import zero_tokens
from evidence.meta_device import Counts, counting, launches_stubbed, narrow_llama
from harness.findings import Finding, report

ARCH = "sm_90"
BLOCK_SIZE = 16
CONTEXT = 4096
SAMPLING = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, logprobs=5)
MIXED_LAYER = (
    "add and norm",
    "rotate and store",
    "paged decode",
    "chunked prefill",
    "add and norm",
    "SiLU and multiply",
)


class IdleDriver(AbsentDriver):
    """Loads any kernel, and counts launches in place of making them."""

    def __init__(self) -> None:
        super().__init__(ARCH, device=f"{ARCH}, idle")
        self.launches = 0

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *_: object) -> None:
        self.launches += 1


@contextmanager
def dispatching() -> Iterator[IdleDriver]:
    """Take launches through Triton's own dispatch for an H100, and stop them at the driver.

    Their tensors may be on the CPU, where they are allocated faster than on the "meta" device.
    """
    driver = IdleDriver()
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(launch, "current_target", lambda _: Target(ARCH, GPUS[ARCH].sms)),
    ):
        yield driver


def step_of(decodes: int = 0, prompts: int = 0, chunks: int = 0) -> Plan:
    """Return a step whose contexts are long enough for every split and merge to be launched."""
    shapes = [(CONTEXT, 1)] * decodes + [(0, 64)] * prompts + [(CONTEXT, 64)] * chunks
    spans = []
    for number, (start, length) in enumerate(shapes):
        blocks = tuple(range(-(-(start + length) // BLOCK_SIZE)))
        span = synthetic_span(start, length, blocks, number)
        spans.append(span._replace(params=SAMPLING))
    return Plan(tuple(spans))


def long_decodes(seqs: int) -> Iterator[Plan]:
    """Yield the scheduler's steps, over contexts of about CONTEXT that take new blocks in turn."""
    config = EngineConfig(block_size=BLOCK_SIZE, chunk_size=None, max_num_seqs=seqs)
    scheduler = make_scheduler(config, num_blocks=seqs * CONTEXT, max_model_len=2 * CONTEXT)
    for index in range(seqs):
        prompt = [0] * (CONTEXT + index % BLOCK_SIZE)
        scheduler.add(Request(index, prompt, SamplingParams(max_tokens=CONTEXT)))
    for step in count():
        plan = scheduler.plan(step)
        if step:
            yield plan
        scheduler.commit(plan, zero_tokens(plan), step)


def count_step(executor: ModelExecutor, plan: Plan) -> Counts:
    with counting() as counts:
        executor.submit(plan).result()
    return counts


def step_findings() -> Iterator[Finding]:
    steps = {"decode": step_of(decodes=64), "mixed": step_of(decodes=64, prompts=2, chunks=1)}
    for name, plan in steps.items():
        shallow, deep = (count_step(narrow_llama(layers, "meta"), plan) for layers in (2, 4))
        per_layer = (deep.launches - shallow.launches) / 2
        yield Finding(f"{name} step: launches a layer", per_layer, most=12)
        yield Finding(f"{name} step: copies to the device", deep.uploads, most=2)
        yield Finding(f"{name} step: those that are not pinned", deep.unpinned_uploads, most=0)
        yield Finding(f"{name} step: waits for the device", deep.syncs, most=1)


def sampler_findings() -> Iterator[Finding]:
    def count_sampler(rows: int) -> Counts:
        logits = torch.empty(rows, 128_256, dtype=torch.bfloat16, device="meta")
        with counting() as counts:
            sample(logits, step_of(decodes=rows).spans, engine_seed=0).read()
        return counts

    few, many = count_sampler(8), count_sampler(64)
    yield Finding("sampler with filters and logprobs, 64 rows: operations", many.launches)
    yield Finding("the same, over those at 8 rows", many.launches / few.launches, most=1)
    yield Finding("the same: waits for the device", many.syncs, most=1)


def graph_and_overlap_findings() -> Iterator[Finding]:
    """Run the real engine loop, with only the device's part left out, and count its steps."""
    executor = narrow_llama(1, "cpu", num_blocks=1024, chunk_size=512, max_num_seqs=32)
    shapes = executor.use_graphs(capture=lambda forward: forward).shapes
    mixed_fits = []
    in_flight: list[Plan] = []
    planned_ahead = []

    class Submitted:
        def result(self) -> Executed:
            return Executed(zero_tokens(in_flight.pop(0)))

    class Watching:
        def submit(self, plan: Plan) -> Submitted:
            planned_ahead.append(bool(in_flight))
            in_flight.append(plan)
            known = [span._replace(tokens=(0,) * len(span.tokens)) for span in plan.spans]
            batch = executor.batches.build(known)
            if batch.decodes and (batch.prompts or batch.chunks):
                mixed_fits.append(shapes.fit(batch) is not None)
            return Submitted()

    scheduler = make_scheduler(executor.config, executor.num_blocks, executor.max_model_len)
    for index in range(100):
        prompt = [0] * (20 + index * 37 % 700)
        scheduler.add(Request(index, prompt, SamplingParams(max_tokens=5 + index % 40)))
    engine = Engine(scheduler, Watching(), VirtualClock(), overlap=True)
    while scheduler.has_work():
        engine.step()
    yield Finding("mixed steps that a graph fits, share", statistics.fmean(mixed_fits), least=0.95)
    yield Finding(
        name="with overlap, steps submitted while the last one runs, share",
        value=statistics.fmean(planned_ahead),
        least=0.95,
    )


def median_us(call: Callable[[], object], calls: int = 100, rounds: int = 21) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times) * 1e6


def wrapper_calls() -> dict[str, Callable[[], object]]:
    """Return a call of each kernel's wrapper. Attention's allocates, launches and merges."""
    executor = narrow_llama(1, "cpu")
    (layer,) = executor.model.layers
    operations = executor.backend.operations
    plans = {
        "paged decode": step_of(decodes=64),
        "ragged prefill": step_of(prompts=1),
        "chunked prefill": step_of(chunks=1),
    }
    qkv = torch.empty(64, 48, 128, dtype=torch.bfloat16)
    assert isinstance(layer, PagedLayer)
    q, k, v = qkv.split([32, 8, 8], 1)
    rows = qkv.flatten(1)
    calls: dict[str, Callable[[], object]] = {}
    for name, plan in plans.items():
        batch = executor.batches.build(plan.spans)
        calls[name] = partial(layer.attention, batch, q, k, v)
    calls["rotate and store"] = partial(layer.writer, qkv, Rotation(k, v), batch.slots)
    calls["add and norm"] = partial(operations.add_and_norm, rows, rows, rows[0], 1e-5)
    calls["SiLU and multiply"] = partial(operations.gate, rows)
    return calls


@torch.inference_mode()
def wrapper_findings(driver: IdleDriver) -> Iterator[Finding]:
    calls = wrapper_calls()
    for call in calls.values():
        call()  # compiles, and prepares attention as a step's first layer does

    def mixed_layer() -> None:
        for name in MIXED_LAYER:
            calls[name]()

    for name, call in calls.items():
        with launches_stubbed():
            alone_us = median_us(call)
        yield Finding(f"{name}: host time in the wrapper alone, us", alone_us, most=20)
        yield Finding(f"{name}: with Triton's dispatch, us", median_us(call))
    before = driver.launches
    mixed_layer()
    launches = driver.launches - before
    yield Finding("a mixed layer: Triton launches that reach the driver", launches, least=8)
    layer_us = median_us(mixed_layer)
    yield Finding("a mixed layer: wrappers and Triton's dispatch, us", layer_us)
    yield Finding("a 32-layer mixed step: wrappers and Triton's dispatch, ms", 32 * layer_us / 1000)


def batch_findings() -> Iterator[Finding]:
    name = "building a batch of 256 sequences of 4k, ms"
    yield Finding(name, build_ms(list(islice(long_decodes(seqs=256), 200))), most=0.3)
    yield Finding(
        name="the same between the scheduler's steps, on colder caches, ms",
        value=build_ms(islice(long_decodes(seqs=256), 200)),
    )


@torch.inference_mode()
def build_ms(plans: Iterable[Plan]) -> float:
    """Time building a batch, with the table's update and gather, which a GPU only launches."""
    batches = BatchBuilder(BLOCK_SIZE, torch.device("cpu"), Routing())
    seconds = []
    for plan in plans:
        start = time.perf_counter()
        batches.build(plan.spans)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def all_findings(counts_only: bool) -> Iterator[Finding]:
    with dispatching() as driver:
        yield from step_findings()
        yield from sampler_findings()
        yield from graph_and_overlap_findings()
        if not counts_only:
            yield from wrapper_findings(driver)
            yield from batch_findings()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts-only", action="store_true", help="time nothing")
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    return report(all_findings(options.counts_only), options.csv)


if __name__ == "__main__":
    sys.exit(main())
