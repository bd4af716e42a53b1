"""The validation's twin of the scheduler plans the same steps as the scheduler."""

import numpy as np
import pytest

from batchline.config import EngineConfig
from batchline.spec.loading import load_spec
from batchline_lab.measure.replay import replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import Overhead, load_hardware
from batchline_lab.workloads.build import Item
from helpers import closed_loop


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefill_first", [False, True])
@pytest.mark.parametrize("num_blocks", [24, 1000], ids=["preempting", "roomy"])
def test_the_twin_plans_the_schedulers_steps(overlap, prefill_first, num_blocks):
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
    engine = simulated_engine(config, CostModel(spec, load_hardware("h100"), Overhead()))
    run = replay(engine, items, spec.vocab, concurrency=5, closed_loop=True, turnaround_s=1e-12)
    assert run.steps["preemptions"].any() == (num_blocks == 24)

    steps, requests = closed_loop.closed_loop_schedule(items, config, num_blocks)
    tokens = steps[:, closed_loop.DECODES] + steps[:, closed_loop.QUERIES]
    assert tokens.tolist() == (run.steps["useful_tokens"] + run.steps["recomputed_tokens"]).tolist()
    ends_ms = 1000 * np.append(0, run.steps["model_s"].cumsum())
    arrivals_ms = ends_ms[requests[:, closed_loop.SENDING]]
    for moment, latency in ((closed_loop.FIRST_TOKEN, "ttft"), (closed_loop.LAST_TOKEN, "e2el")):
        waited_ms = ends_ms[requests[:, moment]] - arrivals_ms
        assert waited_ms == pytest.approx(run.requests[f"{latency}_ms"])
