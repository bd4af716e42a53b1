import math

import pytest

from batchline_lab.measure.capacity import HIGHEST, Capacity, Trial, search_capacity
from batchline_lab.measure.metrics import Limits, measure
from batchline_lab.measure.probes import ProbeLengths
from batchline_lab.measure.replay import replay
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from support.fake_executor import fake_engine
from support.sweeps import QUIET, ROOT, sweep, table


def one_slot(limits, burstiness=1.0, seed=0):
    """A queue before a server that takes half a second: its saturation is 2 requests a second."""

    def run_probe(rate, requests, watch=None):
        workload = WorkloadSettings(
            name="fixed",
            num_requests=requests,
            rate=rate,
            burstiness=burstiness,
            input_len=1,
            output_len=1,
        )
        items = build_workload(workload, seed, vocab=5)
        if watch:
            watch.expect([1] * requests)
        engine = fake_engine(max_num_seqs=1, step_s=0.5)
        run = replay(engine, items, vocab=5, on_finish=watch.see if watch else lambda _: None)
        return Trial(run, measure(run, limits, max_num_seqs=1))

    return run_probe


def search(run_probe, limits, available=10**6, simulated=True):
    lengths = ProbeLengths(asked=20, available=available, simulated=simulated)
    return search_capacity(run_probe, lengths, limits, Capacity()).metrics


def test_a_capacity_holds_on_another_long_run_and_a_fifth_more_does_not():
    limits = Limits(ttft_ms=4000)
    found = search(one_slot(limits), limits)
    assert found["saturation_rps"] == pytest.approx(2)
    assert found["completed"] == 6000
    assert not found["capacity_is_upper_bound"]
    assert found["capacity_rps_low"] < found["capacity_rps"] < found["capacity_rps_high"]
    another = one_slot(limits, seed=1)
    assert another(0.93 * found["capacity_rps"], 6000).metrics["meets_slo"]
    assert not another(1.2 * found["capacity_rps"], 6000).metrics["meets_slo"]


@pytest.mark.parametrize("limits", [Limits(ttft_ms=10**9), Limits(itl_ms=1)], ids=str)
def test_no_limit_is_loose_enough_for_a_rate_past_saturation(limits):
    found = search(one_slot(limits, burstiness=1e6), limits, available=300)
    assert found["capacity_rps"] == pytest.approx(2 * HIGHEST)


def test_a_limit_that_no_rate_meets():
    limits = Limits(ttft_ms=499)
    found = search(one_slot(limits), limits)
    assert (found["capacity_rps"], found["meets_slo"]) == (0, False)


@pytest.mark.parametrize("short", [{"available": 300}, {"simulated": False}], ids=str)
def test_a_short_trace_or_a_real_run_gives_an_upper_bound(short):
    limits = Limits(ttft_ms=4000)
    found = search(one_slot(limits), limits, **short)
    assert found["completed"] <= 300
    assert found["capacity_is_upper_bound"]


def test_a_sweep_says_that_a_short_trace_gives_an_upper_bound(tmp_path, capsys):
    trace = ["workload=trace", f"workload.path={ROOT}/docs/examples/twenty_requests.csv"]
    search = ["executor=sim", "slo.ttft_ms=1000", "capacity.search=true"]
    assert sweep(tmp_path, "study=single", *QUIET, *trace, *search) == 0
    (row,) = table(tmp_path)
    assert row["capacity_is_upper_bound"].lower() == "true"
    assert math.isfinite(float(row["capacity_rps_high"]))
    assert "upper bound" in capsys.readouterr().out
