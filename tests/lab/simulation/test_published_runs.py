"""The steps that are listed for a fit are those that a sweep's replay records, one by one."""

import numpy as np
import pytest

from batchline.config import EngineConfig
from batchline.spec.loading import load_spec
from batchline_lab.measure.replay import replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.fitting.published_runs import list_steps
from batchline_lab.simulation.hardware import Overhead, load_hardware
from batchline_lab.workloads.build import Item


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefill_first", [False, True])
@pytest.mark.parametrize("num_blocks", [24, 1000], ids=["preempting", "roomy"])
def test_the_listed_steps_are_those_of_a_replay(overlap, prefill_first, num_blocks):
    lengths = np.random.default_rng(0).integers(2, 40, size=(60, 2)).tolist()
    items = [Item(0.0, [0] * prompt, output) for prompt, output in lengths]
    config = EngineConfig(
        block_size=4,
        chunk_size=24,
        max_num_seqs=5,
        num_blocks=num_blocks,
        overlap=overlap,
        prefill_first=prefill_first,
    )
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    costs = CostModel(spec, load_hardware("h100"), Overhead())
    engine = simulated_engine(config, costs)
    run = replay(engine, items, spec.vocab, concurrency=5, closed_loop=True, turnaround_s=1e-12)
    assert run.steps["preemptions"].any() == (num_blocks == 24)

    schedule = list_steps(simulated_engine(config, costs), items)
    decodes, decode_keys, queries, keys, *_ = schedule.steps.T
    sampled = run.batches["step"]
    contexts = np.bincount(sampled, run.batches["kv_len"])
    assert (decode_keys + keys)[sampled].tolist() == contexts[sampled].tolist()
    tokens = decodes + queries
    assert tokens.tolist() == (run.steps["useful_tokens"] + run.steps["recomputed_tokens"]).tolist()
    ends_ms = 1000 * np.append(0, run.steps["model_s"].cumsum())
    arrivals_ms = ends_ms[schedule.sent]
    for moment, latency in ((schedule.first_token, "ttft"), (schedule.last_token, "e2el")):
        waited_ms = ends_ms[moment] - arrivals_ms
        assert waited_ms == pytest.approx(run.requests[f"{latency}_ms"])
