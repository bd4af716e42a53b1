import math

import numpy as np
import pytest

from batchline_lab.measure.intervals import Spread, combine
from batchline_lab.workloads.resampling import resample_trace
from batchline_lab.workloads.traces import Trace, TraceRequest

METRIC = "p99_ttft_ms"


def runs(*values):
    return [{METRIC: value} for value in values]


def test_an_interval_is_students_factor_either_way_and_narrows_with_the_runs_averaged():
    three = runs(10 / math.e**0.1, 10, 10 * math.e**0.1)
    factor = math.exp(4.3027 * 0.1)
    assert Spread(three).around(11, METRIC) == pytest.approx((11 / factor, 11 * factor), rel=1e-4)
    assert Spread(three, averaged=4).around(11, METRIC).high == pytest.approx(
        11 * factor**0.5, 1e-4
    )


@pytest.mark.parametrize("values", [(), (5, 6), (5, 6, 0), (5, 6, None), (5, 6, math.nan)])
def test_too_few_runs_or_one_without_the_figure_give_none(values):
    assert Spread(runs(*values)).around(5, METRIC) is None


def test_skewed_figures_are_covered_and_no_bound_is_negative():
    draws = np.random.default_rng(0).lognormal(sigma=0.6, size=(500, 11))
    low, high = np.transpose([Spread(runs(*rest)).around(first, METRIC) for first, *rest in draws])
    truth = math.exp(0.6**2 / 2)
    assert 0.9 < np.mean((low <= truth) & (truth <= high)) < 0.98
    assert low.min() > 0


def test_pairing_cancels_the_luck_that_two_settings_share():
    luck = np.array([1, 9, 3, 0.2, 5])
    slow = Spread(runs(*(luck * [6, 6.3, 5.8, 6.1, 5.9])))
    fast = Spread(runs(*luck))
    assert slow.around(6, METRIC).low < fast.around(1, METRIC).high
    assert slow.over(fast, METRIC).around(6, METRIC) == pytest.approx((5.5, 6.55), rel=0.01)
    assert slow.over(Spread(runs(1, 2, 3)), METRIC).around(6, METRIC) is None


def test_a_figure_that_met_a_rare_event_reaches_back_to_the_other_runs():
    assert Spread(runs(*[1.0] * 10)).around(0.7, METRIC) == (0.7, 1)


def test_repeats_are_averaged_and_one_upper_bound_makes_the_mean_one():
    repeats = [
        {"capacity_rps": rate, "capacity_is_upper_bound": rate == 11} for rate in (9, 10, 11)
    ]
    repeats = [each | {"meets_slo": each["capacity_rps"] < 11, "completed": 4} for each in repeats]
    figures = combine(
        repeats, Spread.of(repeats, [], is_real=False, has_trace=False), with_std=True
    )
    assert (figures["capacity_rps"], figures["capacity_rps_std"]) == (10, 1)
    assert figures["capacity_rps_high"] == pytest.approx(12.83, abs=0.01)
    assert figures["capacity_is_upper_bound"] is True
    assert (figures["meets_slo"], repr(figures["completed"])) == (False, "4")


@pytest.mark.parametrize(
    "content", [lambda row: {"hashes": (row,)}, lambda row: {"prompt": (0, row)}]
)
def test_a_resampled_trace_keeps_its_stretches_and_repeats_no_prompt(content):
    requests = [
        TraceRequest(time=2.0 * row, input_len=row, output_len=1, **content(row))
        for row in range(60)
    ]
    drawn = resample_trace(Trace("any", requests, 16), seed=1).requests
    rows = np.array([request.input_len for request in drawn])
    assert [request.time for request in drawn] == [request.time for request in requests]
    assert 0 < np.count_nonzero(np.diff(rows) % 60 != 1) <= 5
    assert len(set(rows)) < len({(each.hashes, each.prompt) for each in drawn}) == 60


def test_real_repeats_tell_a_gain_from_the_drift_between_points():
    def interval_of_ratio(*points):
        own, base = (Spread.of(runs(*each), [], is_real=True, has_trace=False) for each in points)
        return own.over(base, METRIC).around(np.mean(points[0]) / np.mean(points[1]), METRIC)

    # These are of the same work on a shared machine, two minutes apart.
    assert interval_of_ratio([114, 106, 118, 115, 120], [81, 88, 96, 85, 87]).low < 1
    assert (
        interval_of_ratio([105, 105.3, 104.8, 105.1, 104.9], [100, 99.8, 100.2, 100, 100]).low > 1
    )
