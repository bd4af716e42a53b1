"""A run has the load that was asked for."""

from itertools import pairwise

import pytest

from batchline.checks import SettingError
from batchline_lab.measure.replay import replay
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import read_trace
from support.fake_executor import expected_output, fake_engine
from support.sweeps import QUIET, sweep, table


def items_of(seed=0, **settings):
    return build_workload(WorkloadSettings(**settings), seed, vocab=5)


@pytest.mark.parametrize("burstiness", [1e-9, 0.2, 1, 50])
@pytest.mark.parametrize("seed", range(3))
def test_arrivals_have_exactly_the_rate(seed, burstiness):
    items = items_of(seed, name="fixed", num_requests=24, rate=10, burstiness=burstiness)
    assert items[0].arrival == 0
    assert 23 / items[-1].arrival == pytest.approx(10)


def test_one_request_needs_no_gap():
    assert items_of(name="fixed", num_requests=1, rate=10)[0].arrival == 0


def test_range_ratio_spreads_both_lengths_evenly():
    items = items_of(name="fixed", num_requests=210, input_len=100, output_len=10, range_ratio=0.8)
    assert sorted(len(item.prompt) for item in items) == sorted(list(range(80, 101)) * 10)
    assert sorted(item.output_len for item in items) == sorted([8, 9, 10] * 70)


def test_skip_passes_over_rows_and_restarts_the_clock(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,input_len,output_len\n0,1,1\n5,2,1\n7,3,1\n8,4,1\n")
    rows = read_trace(path, num_requests=2, time_unit="s", skip=1).requests
    assert [(row.time, row.input_len) for row in rows] == [(0, 2), (2, 3)]
    with pytest.raises(SettingError, match=r"no requests past workload\.skip=4"):
        read_trace(path, skip=4)


def converse(concurrency=None, **engine_settings):
    settings = {"input_len": 6, "output_len": 3, "turns": 3, "think_s": 10.0}
    items = items_of(name="multi_turn", num_requests=6, **settings)
    engine = fake_engine(prefix_caching=True, **engine_settings)
    finished = []
    run = replay(engine, items, 5, concurrency, bool(concurrency), on_finish=finished.append)
    return sorted(finished, key=lambda request: request.id), run


def test_a_turn_extends_the_last_and_arrives_after_its_answer():
    requests, run = converse()
    for earlier, later in (*pairwise(requests[:3]), *pairwise(requests[3:])):
        assert list(later.prompt[:-6]) == [*earlier.prompt, *earlier.output]
        assert later.output == expected_output(later.prompt, 3)
        assert later.arrival == earlier.token_times[-1] + 10
    assert run.steps["prefix_hit_tokens"].sum() == 2 * (8 + 16)


def test_a_client_stays_with_its_conversation():
    requests, _ = converse(concurrency=1)
    assert requests[3].arrival == requests[2].token_times[-1]


@pytest.mark.parametrize("too_small", [{"num_blocks": 3}, {"max_model_len": 12}], ids=str)
def test_a_failed_turn_ends_its_conversation(too_small):
    _, run = converse(concurrency=1, **too_small)
    assert list(run.requests["finish_reason"]) == ["length", "rejected", "rejected"] * 2


def test_a_sweep_of_conversations_hits_the_prefix_cache(tmp_path):
    overrides = ["executor=sim", "workload=multi_turn", "prefix_caching=true", "workload.rate=5"]
    assert sweep(tmp_path, "study=single", *QUIET, *overrides) == 0
    assert float(table(tmp_path)[0]["prefix_hit_rate"]) > 0.4


def test_a_setting_of_another_workload_is_refused(tmp_path, capsys):
    assert sweep(tmp_path, "study=single", *QUIET, "executor=sim", "+workload.skip=3") == 1
    assert "workload.skip applies to workload=trace" in capsys.readouterr().err
