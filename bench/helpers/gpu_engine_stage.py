"""The GPU suite's engine stage: a check against the reference, then speed, idleness and vLLM."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from batchline import LLM, SamplingParams
from helpers.device_idle import with_idle_share
from helpers.engine_check import (
    Mode,
    Workload,
    compare_with_reference,
    generate_watched,
    open_engine,
    saved_model,
    workload,
)
from helpers.engine_loads import (
    LLAMA,
    Job,
    Load,
    Trial,
    loads,
    mixed_load,
    model_folder,
    settings,
    throughput,
    warm_up,
)
from helpers.gpu_stage_file import Stage
from helpers.measurements import OURS
from helpers.peer_process import run_alone
from helpers.vllm_engine import VLLM, vllm_trial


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


class RandomLlama:
    """One engine for every mode, so that its weights are made and its graphs captured once."""

    def __init__(self, toy: bool) -> None:
        with model_folder(toy) as folder:
            self.llm = LLM(folder, backend="triton", random_weights=True, **settings(toy)._asdict())
        executor = self.llm.executor
        self._graphs = executor.graphs or executor.use_graphs(capture=lambda forward: forward)
        executor.warm_up()

    @contextmanager
    def running_in(self, mode: Mode) -> Iterator[None]:
        self.llm.executor.graphs = self._graphs if mode.graphs else None
        self.llm.engine.overlap = mode.overlap
        yield
        if mode.graphs and not self._graphs.enabled:
            raise RuntimeError("the graphs fell back to eager; see the warning in log.txt")

    def generate(self, jobs: Sequence[Job]) -> list[int]:
        params = [
            SamplingParams(max_tokens=job.output_tokens, temperature=0, ignore_eos=True)
            for job in jobs
        ]
        outputs = self.llm.generate([job.prompt for job in jobs], params)
        return [len(output.token_ids) for output in outputs]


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
        outputs, usage = generate_watched(llm, load.jobs, mode.graphs)
        keep(usage)
        agreement = compare_with_reference(folder, load.jobs, outputs, dtype)
        keep(agreement)
        agreement.verify()
        usage.verify(mode)


def give_vllm_its_turn(stage: Stage) -> None:
    """Each load that it does not reach gets a row that says why."""
    failure = run_alone(stage, VLLM, package=VLLM, share=0.95)
    reached = sum(row["engine"] == VLLM for row in stage.rows())
    for load in loads(toy=stage.rehearse)[reached:]:
        stage.save(vllm_trial(load), failure)


def _trial(mode: Mode, load: Load, profiled: bool = False) -> Trial:
    return Trial(
        shape=LLAMA,
        graphs=mode.graphs,
        batch=load.batch,
        engine=OURS,
        overlap=mode.overlap,
        load=load.name,
        profiled=profiled,
    )


def _measure_ours(stage: Stage) -> None:
    llama = RandomLlama(toy=stage.rehearse)
    for load in loads(toy=stage.rehearse):
        warm_up(llama.generate, load)
        for mode in MODES:
            trial = _trial(mode, load)
            with stage.measuring(trial, required=True) as keep, llama.running_in(mode):
                keep(throughput(llama.generate, load))

    # Last, so that no timed pass runs in a process that the profiler has hooked.
    mixed = mixed_load(toy=stage.rehearse)
    for mode in MODES:
        trial = _trial(mode, mixed, profiled=True)
        with stage.measuring(trial, required=True) as keep, llama.running_in(mode):
            speed, share = with_idle_share(lambda: throughput(llama.generate, mixed), stage.device)
            keep(speed)
            keep(Idle(share))
