"""Replay, metrics and answers, on an executor whose every step takes a known time."""

import math

import pytest

from batchline_lab.measure.capacity import search_capacity
from batchline_lab.measure.metrics import combine, measure
from batchline_lab.measure.replay import replay
from batchline_lab.results.answers import best_of, pareto_front
from batchline_lab.sweep.settings import Capacity, Limits
from batchline_lab.workloads.build import Item
from support.fake_executor import fake_engine


def run(rows, concurrency=None, closed_loop=False, **settings):
    return replay(
        fake_engine(**settings),
        [Item(at, [1] * n, out) for at, n, out in rows],
        10,
        concurrency,
        closed_loop,
    )


def test_metrics_worked_out_by_hand():
    # Steps of 1 s. A: tokens at 1, 2, 5, stalled by B's two chunks. B arrives at 1.5: its one token comes at 4.
    result = run([(0, 2, 3), (1.5, 8, 1)], chunk_size=4, prefill_first=True, max_num_seqs=2)
    expected = {
        "completed": 2,
        "failed": 0,
        "duration": 5,
        "total_input_tokens": 10,
        "total_output_tokens": 4,
    }
    expected |= {
        "request_throughput": 0.4,
        "output_throughput": 0.8,
        "mean_ttft_ms": 1750,
        "p99_ttft_ms": 2485,
    }
    expected |= {
        "mean_tpot_ms": 2000,
        "median_itl_ms": 2000,
        "p99_itl_ms": 2980,
        "mean_e2el_ms": 3750,
    }
    expected |= {
        "slot_occupancy": 0.7,
        "useful_tokens": 12,
        "median_queue_ms": 250,
        "peak_blocks": 3,
    }
    metrics = measure(result, Limits(), 2)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert result.steps["live_kv_share"].tolist() == pytest.approx(
        [2 / 4, 3 / 4, 7 / 12, 11 / 12, 1]
    )
    for limits, goodput, met in (
        ({}, 0.4, True),
        ({"ttft_ms": 2000}, 0.2, False),
        ({"itl_ms": 2990}, 0.2, True),
        ({"ttft_ms": 2000, "tpot_ms": 1}, 0, False),
    ):
        metrics = measure(result, Limits(**limits), 2)
        assert (metrics["request_goodput"], metrics["meets_slo"]) == (goodput, met)


@pytest.mark.parametrize("concurrency", [None, 1])
def test_latency_grows_with_the_queue_even_when_it_is_in_the_client(concurrency):
    result = run(
        [(index / 10, 1, 1) for index in range(10)], concurrency, max_num_seqs=1, step_s=0.5
    )
    assert result.requests["ttft_ms"].tolist() == pytest.approx(
        [500 + 400 * index for index in range(10)]
    )


@pytest.mark.parametrize("policy", ["continuous", "static"])
def test_in_a_closed_loop_a_request_arrives_when_its_client_is_free(policy):
    result = run([(0, 1, 2)] * 6, 2, closed_loop=True, policy=policy)
    assert result.requests["arrival_s"].tolist() == [0, 0, 2, 2, 4, 4] and set(
        result.requests["e2el_ms"]
    ) == {2000}


def test_slot_efficiency_is_the_sum_of_lengths_over_size_times_longest():
    result = run([(0, 1, 2), (0, 9, 10), (0, 3, 3)], policy="static", chunk_size=5)
    assert measure(result, Limits(), 3)["slot_efficiency"] == 15 / 30


def test_failed_requests_are_counted_and_only_the_settings_own_disqualify_it():
    rows = [(0, 2, 2), (0, 2, 0), (0, 30, 30)]
    metrics = measure(run(rows, max_model_len=50), Limits(), 1)
    assert (metrics["completed"], metrics["failed"], metrics["meets_slo"]) == (1, 2, True)
    metrics = measure(run(rows, num_blocks=2), Limits(), 1)
    assert (metrics["completed"], metrics["failed"], metrics["meets_slo"]) == (1, 2, False)


def test_the_timeline_reuses_a_freed_slot():
    slots = run([(0, 2, 1), (0, 2, 3), (0, 2, 2)], max_num_seqs=2).slots
    assert list(zip(*slots.values(), strict=True)) == [
        (0, 0, 0, 0),
        (0, 1, 1, 0),
        (1, 1, 1, 1),
        (1, 0, 2, 0),
        (2, 1, 1, 1),
        (2, 0, 2, 1),
    ]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"ttft_ms": 501}, 2), ({"itl_ms": 1}, 1 / (0.5 - 2 / 99.5)), ({"ttft_ms": 499}, 0)],
)
def test_capacity_of_one_slot_that_takes_half_a_second(limits, expected):
    def run_at(rate):
        result = run([(index / rate, 1, 1) for index in range(200)], max_num_seqs=1, step_s=0.5)
        return result, measure(result, Limits(**limits), 1)

    metrics = search_capacity(run_at, Capacity(tolerance=0.005))[1]
    assert metrics["capacity_rps"] == pytest.approx(expected, rel=0.006) and metrics[
        "meets_slo"
    ] == (expected > 0)


def test_repeats_give_a_mean_and_a_spread():
    combined = combine(
        [{"output_throughput": x, "completed": 4, "meets_slo": x > 1} for x in (1.0, 3.0)]
    )
    assert combined == {
        "output_throughput": 2,
        "completed": 4,
        "meets_slo": False,
        "output_throughput_std": math.sqrt(2),
    }


def test_the_front_and_the_best():
    assert pareto_front([(1, 3), (2, 2), (2, 3), (1, 3)]) == [True, True, False, True]
    rows = [
        {"meets_slo": met, "request_goodput": goodput, "mean_e2el_ms": ms}
        for met, goodput, ms in ((False, 9, 1), (True, 5, 9), (True, 4.99, 5), (True, 4, 2))
    ]
    assert best_of(rows) is rows[2] and best_of(rows[:1]) is None
