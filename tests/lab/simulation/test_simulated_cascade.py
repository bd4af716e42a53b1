import pytest

from batchline.scheduling.plan import synthetic_span
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import load_hardware, load_overhead
from batchline_lab.simulation.operators import cascade_work
from support.sweeps import QUIET, sweep, table

KV_BYTES_PER_TOKEN = 32 * 8 * 128 * 2 * 2  # of either model


def both_ways(seqs, shared, model="meta-llama/Llama-3.1-8B"):
    """A step of decodes with 128 keys of their own: its cost plainly, and with `cascade`."""
    spans = []
    for seq in range(seqs):
        own = range(10**6 + 8 * seq, 10**6 + 8 * (seq + 1))
        spans.append(synthetic_span(shared + 127, 1, (*range(shared // 16), *own), seq))
    spec = load_spec(model, prefer_built_in=True)
    hardware = load_hardware("h100")
    costs = CostModel(spec, hardware, load_overhead("vllm", hardware))
    shared = cascade_work(spans, costs.cascade_rule(16))
    return costs.step(spans), costs.step(spans, shared)


def test_the_setting_reaches_the_simulated_engine(tmp_path):
    overrides = ["study=cascade", "case=shared_0,shared_2048", "max_num_seqs=32", *QUIET]
    assert sweep(tmp_path, *overrides, "workload.num_requests=40", "workload.output_len=8") == 0
    tpot = {
        (row["case"], row["cascade"].lower()): float(row["median_tpot_ms"])
        for row in table(tmp_path)
    }
    assert tpot["shared_0", "true"] == tpot["shared_0", "false"]
    assert tpot["shared_2048", "true"] < 0.95 * tpot["shared_2048", "false"]


def test_a_shared_prefix_is_read_once_for_the_same_useful_work():
    plain, cascade = both_ways(seqs=32, shared=2048)
    assert plain.bytes_read - cascade.bytes_read == pytest.approx(31 * 2048 * KV_BYTES_PER_TOKEN)
    assert cascade.useful_flops == plain.useful_flops
    saved = plain.seconds - cascade.seconds
    reading = 31 * 2048 * KV_BYTES_PER_TOKEN / 3.35e12
    assert 0.5 * reading < saved < 1.2 * reading


@pytest.mark.parametrize("batch", [(2, 16384), (9, 2048), (33, 512), (129, 128)])
def test_the_least_sharing_that_it_takes_does_not_lose(batch):
    plain, cascade = both_ways(*batch)
    assert cascade.bytes_read < plain.bytes_read
    assert cascade.seconds < 1.01 * plain.seconds


@pytest.mark.parametrize(
    "batch",
    [(512, 112), (8, 2048), (32, 4096, "mistralai/Mistral-7B-v0.1")],
    ids=["too short", "too little", "past the window"],
)
def test_it_falls_back_where_the_engine_does(batch):
    plain, cascade = both_ways(*batch)
    assert cascade == plain
