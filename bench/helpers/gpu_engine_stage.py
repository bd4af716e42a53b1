"""The GPU suite's engine stage: output tokens per second, the device's idle share, and vLLM."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from batchline import LLM, SamplingParams
from helpers.device_idle import with_idle_share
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


class Mode(NamedTuple):
    graphs: bool
    overlap: bool

    def trial(self, load: Load, profiled: bool = False) -> Trial:
        return Trial(
            shape=LLAMA,
            graphs=self.graphs,
            batch=load.batch,
            engine=OURS,
            overlap=self.overlap,
            load=load.name,
            profiled=profiled,
        )


class Idle(NamedTuple):
    idle_share: float


MODES = (
    Mode(graphs=True, overlap=True),
    Mode(graphs=True, overlap=False),
    Mode(graphs=False, overlap=False),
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
    _measure_ours(stage)
    gc.collect()  # vLLM needs the memory of our weights and cache
    give_vllm_its_turn(stage)


def give_vllm_its_turn(stage: Stage) -> None:
    """Each load that it does not reach gets a row that says why."""
    failure = run_alone(stage, VLLM, package=VLLM, share=0.95)
    reached = sum(row["engine"] == VLLM for row in stage.rows())
    for load in loads(toy=stage.rehearse)[reached:]:
        stage.save(vllm_trial(load), failure)


def _measure_ours(stage: Stage) -> None:
    llama = RandomLlama(toy=stage.rehearse)
    for load in loads(toy=stage.rehearse):
        warm_up(llama.generate, load)
        for mode in MODES:
            with stage.measuring(mode.trial(load), required=True) as keep, llama.running_in(mode):
                keep(throughput(llama.generate, load))

    # Last, so that no timed pass runs in a process that the profiler has hooked.
    mixed = mixed_load(toy=stage.rehearse)
    for mode in MODES:
        trial = mode.trial(mixed, profiled=True)
        with stage.measuring(trial, required=True) as keep, llama.running_in(mode):
            speed, share = with_idle_share(lambda: throughput(llama.generate, mixed), stage.device)
            keep(speed)
            keep(Idle(share))
