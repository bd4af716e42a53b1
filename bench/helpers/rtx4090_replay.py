"""Replays a real vLLM run on an RTX 4090, which fills its KV pool, in the simulator."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from batchline.config import EngineConfig
from batchline.spec.loading import load_spec
from batchline_lab.measure.replay import Run, replay
from batchline_lab.results.replay_plot import ReplaySample
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import Hardware, Overhead
from batchline_lab.workloads.build import Item
from helpers.public_data import RTX4090_FOLDER, read_records


class VllmCache(BaseModel):
    block_size: int
    num_gpu_blocks: int
    enable_prefix_caching: bool


class VllmLimits(BaseModel):
    max_num_batched_tokens: int
    max_num_seqs: int


class VllmSetup(BaseModel):
    """meta.json"""

    model: str
    kv_cache: VllmCache
    engine_kwargs: VllmLimits


class VllmRequest(BaseModel):
    """A line of requests.jsonl. Its `arrival_time` is on another clock than these times."""

    input_toks: int
    output_toks: int
    queued_ts: float
    first_token_ts: float
    last_token_ts: float

    def ttft_s(self) -> float:
        return self.first_token_ts - self.queued_ts

    def tpot_s(self) -> float:
        return (self.last_token_ts - self.first_token_ts) / (self.output_toks - 1)


class VllmSample(BaseModel):
    """A row of timeseries.csv."""

    t: float
    waiting: float
    kv_cache_pct: float


class Means(NamedTuple):
    real_ms: float
    simulated_ms: float

    def error_percent(self) -> float:
        return 100 * (self.simulated_ms / self.real_ms - 1)


class Comparison(NamedTuple):
    means: dict[str, Means]  # of tpot and ttft
    series: list[ReplaySample]  # one a second


def _simulate(
    setup: VllmSetup,
    requests: Sequence[VllmRequest],
    hardware: Hardware,
    overhead: Overhead,
) -> Run:
    config = EngineConfig(
        block_size=setup.kv_cache.block_size,
        num_blocks=setup.kv_cache.num_gpu_blocks,
        prefix_caching=setup.kv_cache.enable_prefix_caching,
        chunk_size=setup.engine_kwargs.max_num_batched_tokens,
        max_num_seqs=setup.engine_kwargs.max_num_seqs,
        overlap=True,  # that vLLM's default
    )
    # The prompts are unknown, so each is distinct: only a preempted request finds cached blocks.
    items = [
        Item(
            arrival=request.queued_ts - requests[0].queued_ts,
            prompt=[index] * request.input_toks,
            output_len=request.output_toks,
        )
        for index, request in enumerate(requests)
    ]
    spec = load_spec(setup.model, prefer_built_in=True)
    costs = CostModel(spec=spec, hardware=hardware, overhead=overhead)
    engine = simulated_engine(config=config, costs=costs)
    return replay(engine=engine, items=items, vocab=spec.vocab)


def _beside_simulated(real: VllmSample, run: Run, num_blocks: int) -> ReplaySample:
    starts = run.steps["start_s"]
    waiting = 0.0
    blocks = 0.0
    if real.t <= starts[-1]:
        step = starts.searchsorted(real.t) - 1
        waiting = float(run.steps["waiting"][step])
        blocks = float(run.steps["blocks_in_use"][step])
    return ReplaySample(
        time_s=real.t,
        real_waiting=real.waiting,
        simulated_waiting=waiting,
        real_pool_percent=round(real.kv_cache_pct, 1),
        simulated_pool_percent=round(100 * blocks / num_blocks, 1),
    )


def compare(data: Path, hardware: Hardware, overhead: Overhead) -> Comparison:
    folder = data / RTX4090_FOLDER
    setup = VllmSetup.model_validate_json((folder / "meta.json").read_bytes())
    lines = (folder / "requests.jsonl").read_text().splitlines()
    requests = [VllmRequest.model_validate_json(line) for line in lines]
    requests.sort(key=lambda request: request.queued_ts)
    samples = read_records(folder / "timeseries.csv", VllmSample)

    run = _simulate(setup, requests, hardware, overhead)
    tpot = Means(
        real_ms=1000 * float(np.mean([request.tpot_s() for request in requests])),
        simulated_ms=float(run.requests["tpot_ms"].mean()),
    )
    ttft = Means(
        real_ms=1000 * float(np.mean([request.ttft_s() for request in requests])),
        simulated_ms=float(run.requests["ttft_ms"].mean()),
    )
    series = [_beside_simulated(sample, run, setup.kv_cache.num_gpu_blocks) for sample in samples]
    return Comparison(means={"tpot": tpot, "ttft": ttft}, series=series)
