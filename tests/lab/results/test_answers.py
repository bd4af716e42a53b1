"""A sweep's answer, and what it says about how sure that is."""

from dataclasses import replace

import pytest

from batchline_lab.results.answers import answer_lines, best_of, mark_answers, pareto_front
from batchline_lab.results.point_result import PointResult
from support.sweeps import ROOT, SIMULATED, column, sweep, table


def result(goodput, latency_ms, meets_slo=True, timing="measured"):
    metrics = {
        "meets_slo": meets_slo,
        "request_goodput": goodput,
        "output_throughput": goodput,
        "mean_e2el_ms": latency_ms,
        "p99_ttft_ms": latency_ms,
        "p99_itl_ms": None,
    }
    return PointResult(point="", status="ok", metrics=metrics, facts={"timing": timing})


def test_equal_points_share_the_front():
    assert pareto_front([(1, 3), (2, 2), (2, 3), (1, 3)]) == [True, True, False, True]


def test_the_best_meets_the_limits_and_a_near_tie_goes_to_the_lower_latency():
    misses = result(goodput=9, latency_ms=1, meets_slo=False)
    top = result(goodput=5, latency_ms=9)
    near_top = result(goodput=4.99, latency_ms=5)
    far_below = result(goodput=4, latency_ms=2)
    assert best_of([misses, top, near_top, far_below]) is near_top
    assert best_of([misses]) is None


def test_what_is_not_a_timing_is_no_answer_and_outranks_nothing():
    interpreted = result(goodput=9, latency_ms=1, timing="not a timing (interpreter)")
    marked = mark_answers([interpreted, result(goodput=1, latency_ms=9)])
    assert [point.best for point in marked] == [False, True]
    assert [point.pareto for point in marked] == [False, True]


TRACE = ("workload=trace", f"workload.path={ROOT / 'docs/examples/trace.csv'}")


def searched(gpus, low, capacity, high, is_upper_bound=False, timing="simulated"):
    metrics = {
        "meets_slo": True,
        "completed": 4000,
        "output_throughput_low": 1,
        "capacity_rps": capacity,
        "capacity_rps_low": low,
        "capacity_rps_high": high,
        "capacity_is_upper_bound": is_upper_bound,
        **dict.fromkeys(["output_throughput", "mean_e2el_ms", "p99_ttft_ms", "p99_itl_ms"], 1),
    }
    config = {"executor": "sim", "tensor_parallel": gpus, "slo": {"ttft_ms": 2000}}
    record = {"point": "", "status": "ok", "error": None, "repeats": [metrics]}
    facts = {"timing": timing}
    return PointResult.from_record(record | {"config": config, "metrics": metrics, "facts": facts})


def answer(*results):
    return "\n".join(answer_lines(mark_answers(results), ["tensor_parallel"]))


def test_the_most_per_gpu_is_not_the_highest_capacity():
    text = answer(searched(4, 7.6, 8, 8.4), searched(8, 11.4, 12, 12.6))
    assert "Most per GPU within the limits: tensor_parallel=4\n" in text
    assert "capacity 2.00 req/s/GPU (95%: 1.90 to 2.10)" in text
    assert "+33% per GPU (95%: +25% to +42%), a clear lead." in text
    assert "warning" not in text


def test_ranks_on_a_cpu_get_an_answer_each_and_none_per_gpu():
    text = answer(searched(1, 7, 8, 9, timing="measured"), searched(3, 3, 4, 5, timing="measured"))
    assert "Best within the limits: tensor_parallel=1" in text
    assert "Best within the limits: tensor_parallel=3" in text
    assert "GPU" not in text


def test_a_lead_within_the_intervals_is_a_tie_and_an_upper_bound_settles_nothing():
    text = answer(searched(4, 5, 6.2, 7, is_upper_bound=True), searched(8, 11, 12, 13))
    assert "Most per GPU within the limits: a tie of 2 settings." in text
    assert "tensor_parallel=4: <= 1.55 req/s/GPU" in text
    assert "no clear lead" in text
    assert "the order is not settled" in text


@pytest.mark.parametrize(("timing", "tied"), [("simulated", False), ("measured", True)])
def test_one_real_run_cannot_tell_a_few_percent(timing, tied):
    points = [searched(1, 9.9, 10, 10.1), searched(1, 10.4, 10.5, 10.6)]
    marked = mark_answers([replace(point, facts={"timing": timing}) for point in points])
    assert [result.tied for result in marked] == [tied, tied]


def test_equal_settings_are_called_a_tie(tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED, "block_size=1,16", "max_num_seqs=2,16") == 0
    assert column(tmp_path, "tied") == ["False", "True", "False", "True"]
    printed = capsys.readouterr().out
    assert "A tie: these 2 settings" in printed
    assert "Best" not in printed
    assert "a P99 rests on too few samples: 24 requests" in printed
    assert "preemptions" not in printed


def test_a_traces_repeats_differ_and_the_table_shows_what_applies(tmp_path, capsys):
    overrides = ("workload.num_requests=24", "workload.max_tokens=40", "repeats=3", "num_blocks=60")
    grid = ("tensor_parallel=1,2", "prefix_caching=true", "slo.ttft_ms=9000")
    assert sweep(tmp_path, *SIMULATED, *TRACE, *overrides, *grid) == 0
    for row in table(tmp_path):
        for metric in ("output_throughput", "p99_ttft_ms", "median_tpot_ms"):
            assert float(row[f"{metric}_std"]) > 0
            assert float(row[f"{metric}_low"]) < float(row[metric]) < float(row[f"{metric}_high"])
        per_gpu = float(row["output_throughput"]) / int(row["tensor_parallel"])
        assert float(row["output_throughput_per_gpu"]) == pytest.approx(per_gpu)
    tables = capsys.readouterr().out.partition("Under each figure")[0]
    assert all(header in tables for header in ("per GPU", "hit rate", "preemptions"))
    assert max(map(len, tables.splitlines())) <= 100
