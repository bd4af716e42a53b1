"""The GPU suite's stages that run the whole engine.

`engine` checks it against the reference, and then measures its speed, its idle share and vLLM's
speed. `ranks` checks that several GPUs give one GPU's tokens, and measures their speed.
"""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from batchline import LLM
from gpu_stages.engine_check import (
    Mode,
    Workload,
    compare_with_reference,
    generate_watched,
    open_engine,
    saved_model,
    workload,
)
from gpu_stages.engine_loads import (
    VLLM,
    Load,
    Trial,
    llama_folder,
    loads,
    mixed_load,
    settings,
    throughput,
    vllm_trial,
    warm_up,
)
from gpu_stages.stage import Stage
from harness.models import LLAMA, generate_tokens, model_folder
from harness.workloads import BenchRequest
from micro.results import OURS

EXPERT_MODEL = "openai/gpt-oss-20b"
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 1001}
MODES = (
    Mode(graphs=True, overlap=True),
    Mode(graphs=True, overlap=False),
    Mode(graphs=False, overlap=False),
)
CASCADE_MODES = (
    Mode(graphs=True, overlap=True, cascade=True),
    Mode(graphs=False, overlap=False, cascade=True),
)
CHECKS = (
    *(("bfloat16", mode) for mode in (*CASCADE_MODES, *MODES)),
    ("float32", CASCADE_MODES[0]),
    ("float32", MODES[0]),
)


class Check(NamedTuple):
    """The labels of a row that compares a small model with the reference."""

    dtype: str
    graphs: bool
    overlap: bool
    cascade: bool
    engine: str = OURS
    load: str = "check"


class Idle(NamedTuple):
    idle_share: float


class RanksTrial(NamedTuple):
    """The labels of a row of ranks.json."""

    shape: str
    small: bool
    ranks: int


class SameTokens(NamedTuple):
    same_tokens: bool


def time_engine(stage: Stage) -> None:
    check_engine(stage, CHECKS[:1] if stage.rehearse else CHECKS)
    _measure_ours(stage)
    gc.collect()  # vLLM needs the memory of our weights and cache
    give_vllm_its_turn(stage)


def check_engine(stage: Stage, checks: Sequence[tuple[str, Mode]]) -> None:
    """Fail the stage where a mode differs from the reference, or did not take its paths."""
    load = workload(toy=stage.rehearse)
    with saved_model(load) as folder:
        for dtype, mode in checks:
            _check_mode(stage, folder, load, dtype, mode)
            gc.collect()  # or its graphs might be destroyed in the middle of the next capture


def _check_mode(stage: Stage, folder: str, load: Workload, dtype: str, mode: Mode) -> None:
    with (
        stage.measuring(Check(dtype, *mode), required=True) as keep,
        open_engine(folder, load, mode, dtype) as llm,
    ):
        outputs, usage = generate_watched(llm, load.requests, mode.graphs)
        keep(usage)
        agreement = compare_with_reference(folder, load.requests, outputs, dtype)
        keep(agreement)
        agreement.verify()
        usage.verify(mode)


def give_vllm_its_turn(stage: Stage) -> None:
    """Run vLLM's engine. Each load that it does not reach gets a row that says why."""
    failure = stage.run_peer(VLLM, package=VLLM, share=0.95)
    reached = sum(row["engine"] == VLLM for row in stage.rows())
    for load in loads(toy=stage.rehearse)[reached:]:
        stage.save(vllm_trial(load), failure)


def _measure_ours(stage: Stage) -> None:
    """Time every mode on one engine, so that its weights are made and its graphs captured once."""
    toy = stage.rehearse
    with llama_folder(toy) as folder:
        llm = LLM(folder, backend="triton", random_weights=True, **settings(toy)._asdict())
    graphs = llm.executor.graphs or llm.executor.use_graphs(capture=lambda forward: forward)
    llm.executor.warm_up()
    run = partial(generate_tokens, llm)

    def measure(mode: Mode, load: Load, profiled: bool) -> None:
        llm.executor.graphs = graphs if mode.graphs else None
        llm.engine.overlap = mode.overlap
        trial = Trial(LLAMA, mode.graphs, load.batch, OURS, mode.overlap, load.name, profiled)
        with stage.measuring(trial, required=True) as keep:
            if profiled:
                share = measure_idle_share(lambda: keep(throughput(run, load)), stage.device)
                keep(Idle(share))
            else:
                keep(throughput(run, load))
            if mode.graphs and not graphs.enabled:
                raise RuntimeError("the graphs fell back to eager; see the warning in log.txt")

    for load in loads(toy):
        warm_up(run, load)
        for mode in MODES:
            measure(mode, load, profiled=False)
    for mode in MODES:  # last, so that no timed pass runs in a process that the profiler has hooked
        measure(mode, mixed_load(toy), profiled=True)


def measure_idle_share(call: Callable[[], object], device: torch.device) -> float:
    """Return the share of a call's time in which the device is idle. It must wait for its work.

    On a GPU only the device is traced, since tracing operators would slow the host. On a CPU,
    PyTorch's operators stand in for kernels.
    """
    kind = device.type.upper()
    device_type = getattr(torch.profiler.DeviceType, kind)
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as run:
        start_ns = time.perf_counter_ns()
        call()
        wall_ns = time.perf_counter_ns() - start_ns
    assert run.profiler is not None and run.profiler.kineto_results is not None
    work = [
        (event.start_ns(), event.end_ns())
        for event in run.profiler.kineto_results.events()  # far quicker than `run.events()`
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
    return idle_share(work, wall_ns)


def idle_share(work: Iterable[tuple[int, int]], wall_ns: int) -> float:
    """Return the share of the time that no interval of work covers. Intervals may overlap."""
    busy_ns = 0
    covered_until = 0
    for start, end in sorted(work):
        if end > covered_until:
            busy_ns += end - max(start, covered_until)
            covered_until = end
    if not busy_ns:
        raise RuntimeError("the profiler saw no work on the device; is CUPTI available?")
    return 1 - busy_ns / wall_ns


def time_ranks(stage: Stage) -> None:
    gpus = 2 if stage.rehearse else torch.cuda.device_count()
    ranks = min(8, 2 ** (gpus.bit_length() - 1))
    if ranks == 1:
        raise SystemExit("the ranks stage needs two GPUs")
    for model in (LLAMA, EXPERT_MODEL):
        with stage.measuring(RanksTrial(model, small=True, ranks=ranks), required=True) as keep:
            same = _small_tokens(model, ranks) == _small_tokens(model, ranks=1)
            keep(SameTokens(same))
            stage.failed |= not same
    if not stage.rehearse:
        _time_llama(stage, ranks)


def _small_tokens(model: str, ranks: int) -> list[list[int]]:
    """Generate in float32, where the order of a sum is too slight to change a token."""
    requests = [BenchRequest(list(range(length)), max_new_tokens=6) for length in (3, 40, 300)]
    options = {"dtype": "float32", "num_blocks": 64, "max_model_len": 512}
    with (
        model_folder(SMALL, model) as folder,
        LLM(folder, random_weights=True, tensor_parallel=ranks, **options) as llm,
    ):
        return generate_tokens(llm, requests)


def _time_llama(stage: Stage, ranks: int) -> None:
    """Time the engine stage's mixed load, whose row for one GPU is the comparison."""
    gc.collect()
    load = mixed_load(toy=False)
    options = settings(toy=False)._asdict()
    with (
        stage.measuring(RanksTrial(LLAMA, small=False, ranks=ranks), required=True) as keep,
        LLM(LLAMA, random_weights=True, tensor_parallel=ranks, **options) as llm,
    ):
        llm.executor.warm_up()
        warm_up(partial(generate_tokens, llm), load)
        keep(throughput(partial(generate_tokens, llm), load))
