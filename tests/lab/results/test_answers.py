from batchline_lab.results.answers import best_of, mark_answers, pareto_front
from batchline_lab.results.point_result import PointResult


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


def test_what_is_not_a_timing_is_no_answer_and_no_rival():
    interpreted = result(goodput=9, latency_ms=1, timing="not a timing (interpreter)")
    marked = mark_answers([interpreted, result(goodput=1, latency_ms=9)])
    assert [point.best for point in marked] == [False, True]
    assert [point.pareto for point in marked] == [False, True]
