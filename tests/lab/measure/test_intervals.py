import math

import numpy as np
import pytest
from scipy.signal import lfilter

from batchline_lab.measure.intervals import combine, resample_trace, run_intervals
from batchline_lab.measure.metrics import Limits
from batchline_lab.workloads.traces import Trace, TraceRequest


def bounds(ttft_ms, arrival_s=None):
    """Of requests of one token, a second apart unless told."""
    count = len(ttft_ms)
    requests = {
        "arrival_s": np.arange(count, dtype=float) if arrival_s is None else np.array(arrival_s),
        "queue_ms": np.zeros(count),
        "ttft_ms": np.array(ttft_ms, float),
        "e2el_ms": np.array(ttft_ms, float),
        "tpot_ms": np.full(count, math.nan),
        "output_tokens": np.ones(count, int),
    }
    return run_intervals(requests, np.empty(0), Limits()).bounds


def ends(figures, metric):
    return figures[f"{metric}_low"], figures[f"{metric}_high"]


def test_a_mean_gets_students_interval_over_six_batches():
    figures = bounds(np.repeat([10, 11, 12, 13, 14, 15], 2))
    half = 2.5706 * math.sqrt(3.5 / 6)
    assert ends(figures, "mean_ttft_ms") == pytest.approx((12.5 - half, 12.5 + half), rel=1e-4)


def test_idle_and_shared_time_both_count_towards_throughput():
    figures = bounds([500] * 12, arrival_s=np.repeat(np.arange(6) + 0.5, 2))
    assert ends(figures, "request_throughput") == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("metric", "truth"), [("mean_ttft_ms", 100), ("median_ttft_ms", 100), ("p99_ttft_ms", 123.26)]
)
def test_intervals_cover_dependent_latencies_and_are_not_vast(metric, truth):
    random = np.random.default_rng(0)
    intervals = []
    for _ in range(100):  # each latency remembers some twenty before it
        noise = lfilter([math.sqrt(1 - 0.9**2)], [1, -0.9], random.normal(size=2000))
        intervals.append(ends(bounds(100 + 10 * noise), metric))
    low, high = np.transpose(intervals)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.median(high - low) < 0.15 * truth


def test_a_p99_of_few_requests_may_lie_beyond_the_slowest():
    assert bounds(np.random.default_rng(0).permutation(24) + 1)["p99_ttft_ms_high"] > 24


@pytest.mark.parametrize("ttft_ms", [[5], [math.nan, 5, math.nan]])
def test_one_completed_request_gives_no_interval(ttft_ms):
    assert all(math.isnan(bound) for bound in bounds(ttft_ms).values())


def repeat(metric, value, margin, **others):
    return {
        metric: value,
        f"{metric}_low": value - margin,
        f"{metric}_high": value + margin,
    } | others


@pytest.mark.parametrize(("independent", "expected"), [(True, (9, 11)), (False, (8, 12))])
def test_only_new_requests_narrow_an_interval(independent, expected):
    figures = combine([repeat("p99_itl_ms", 10, margin=2)] * 4, independent)
    assert ends(figures, "p99_itl_ms") == expected


def test_repeats_that_disagree_widen_it_and_one_upper_bound_makes_the_mean_one():
    repeats = [
        repeat("capacity_rps", rate, margin=0.1, capacity_is_upper_bound=rate == 11)
        for rate in (9, 10, 11)
    ]
    figures = combine(repeats, independent=True)
    assert ends(figures, "capacity_rps") == pytest.approx((7.516, 12.484), abs=1e-3)
    assert figures["capacity_is_upper_bound"] is True


@pytest.mark.parametrize("has_prompts", [False, True])
def test_a_resampled_trace_keeps_its_stretches_and_repeats_no_prompt(has_prompts):
    requests = [
        TraceRequest(
            time=2.0 * row, input_len=row, output_len=1, hashes=(row,) if has_prompts else ()
        )
        for row in range(60)
    ]
    drawn = resample_trace(Trace("any", requests, 16), seed=1).requests
    rows = np.array([request.input_len for request in drawn])
    assert [request.time for request in drawn] == [request.time for request in requests]
    assert 0 < np.count_nonzero(np.diff(rows) % 60 != 1) <= 5
    assert (len(set(rows)) == 60) == has_prompts
