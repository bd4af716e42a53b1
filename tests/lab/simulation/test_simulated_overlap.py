import numpy as np
import pytest

from batchline.config import EngineConfig
from batchline.scheduling.plan import synthetic_span
from batchline.spec.loading import load_spec
from batchline_lab.measure.replay import replay
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import Overhead, load_hardware
from batchline_lab.workloads.build import Item


def costs(overhead):
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    return CostModel(spec, load_hardware("h100"), overhead)


@pytest.mark.parametrize("per_sequence", [0.0005, 0.01], ids=["device-bound", "host-bound"])
@pytest.mark.parametrize(("overlap", "combine"), [(True, max), (False, sum), (None, max)])
def test_a_step_costs_the_larger_of_host_and_device_or_both(overlap, combine, per_sequence):
    engine = simulated_engine(EngineConfig(overlap=overlap), costs(Overhead(0.001, per_sequence)))
    run = replay(engine, [Item(arrival=0, prompt=[0] * 50, output_len=20)] * 4, vocab=1)
    device_s = costs(Overhead()).step([synthetic_span(60, 1)] * 4).seconds
    expected = combine([0.001 + 4 * per_sequence, device_s])
    assert np.median(run.gaps_ms) / 1000 == pytest.approx(expected, rel=0.001)
    assert run.steps["model_s"][1:-1] == pytest.approx(expected, rel=0.01)
    assert run.steps["model_s"].sum() == pytest.approx(engine.clock.now())
