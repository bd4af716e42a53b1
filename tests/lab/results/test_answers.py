"""A sweep's answer: who wins, what decided, by how much, and how sure that is."""

import pytest

from batchline_lab.results.answers import answer_lines, mark_answers, pareto_front
from batchline_lab.results.caveats import cautions_on_samples
from batchline_lab.results.point_result import PointResult
from support.sweeps import QUIET, ROOT, SIMULATED, column, sweep, table

TRACE = ("workload=trace", f"workload.path={ROOT / 'docs/examples/trace.csv'}")
LATENCIES = ("mean_e2el_ms", "p99_ttft_ms", "p99_itl_ms")
WITH_INTERVALS = "interval_runs=null"


def point(name, noise=0.0, gpus=1, timing="simulated", meets_slo=True, **figures):
    """A point whose interval runs lie `noise` above and below its figures."""
    figures = dict.fromkeys(["output_throughput", *LATENCIES], 100) | figures
    shares = [1 + noise, 1 / (1 + noise)] * 5 if noise is not None else []
    metrics = figures | {"meets_slo": meets_slo, "completed": 4000}
    record = {
        "point": name,
        "status": "ok",
        "error": None,
        "config": {"executor": "sim", "tensor_parallel": gpus, "case": name, "interval_runs": None},
        "metrics": metrics,
        "facts": {"timing": timing},
        "repeats": [metrics],
        "interval_runs": [{key: value * each for key, value in figures.items()} for each in shares],
    }
    return PointResult.from_record(record)


def answer(*results):
    return "\n".join(answer_lines(mark_answers(results), ["case"]))


def test_equal_points_share_the_front():
    assert pareto_front([(1, 3), (2, 2), (2, 3), (1, 3)]) == [True, True, False, True]


def test_the_answer_names_the_winner_what_decided_and_its_lead():
    text = answer(
        point("slow", output_throughput=50),
        point("next", output_throughput=80, noise=0.02),
        point("top"),
        point("late", output_throughput=900, meets_slo=False),
    )
    assert text.splitlines() == [
        "Best: case=top",
        "  What decided: its output throughput is 100 tok/s.",
        "  That is 1.25 times (95%: 1.19 to 1.31) that of the next, case=next.",
    ]


def test_settings_that_tie_on_throughput_are_told_apart_by_latency():
    results = [point("a", p99_ttft_ms=1744, noise=0.3), point("b", p99_ttft_ms=284)]
    assert [each.decided_by for each in mark_answers(results)] == [None, "p99_ttft_ms"]
    assert "2 settings tie on output throughput and mean end-to-end latency." in answer(*results)


def test_a_lead_within_its_interval_is_a_tie_and_the_quickest_near_the_top_is_best():
    results = [
        point("top", mean_e2el_ms=105, noise=0.2),
        point("near", output_throughput=99.5),
        point("low", output_throughput=90, mean_e2el_ms=99.5),
    ]
    assert [(each.tied, each.best) for each in mark_answers(results)][:2] == [
        (True, False),
        (True, True),
    ]
    assert answer(*results).startswith("A tie: these 3 settings cannot be told apart.\n  case=near")


def test_a_tie_says_why_it_leaves_out_a_setting_with_a_higher_score():
    text = answer(
        point("a"),
        point("b"),
        point("stalls", output_throughput=110, p99_itl_ms=300, noise=0.3),
        point("slow", output_throughput=20),
    )
    assert text.splitlines()[0] == "A tie: these 2 settings cannot be told apart."
    assert text.splitlines()[3:] == ["  1 more tied on output throughput, but lost on P99 ITL."]


@pytest.mark.parametrize(("timing", "tied"), [("simulated", False), ("measured", True)])
def test_without_an_interval_one_real_run_cannot_tell_drift_from_a_gain(timing, tied):
    rates = (77.4, 98.3)  # two runs of one setting
    results = [point(str(rate), None, timing=timing, output_throughput=rate) for rate in rates]
    assert [result.tied for result in mark_answers(results)] == [tied, tied]
    assert ("1.27 times (no interval)" in answer(*results)) != tied
    (caution,) = cautions_on_samples(results)
    assert ("repeats=5" if tied else "interval_runs=10") in caution


def test_what_is_not_a_timing_is_no_answer_and_outranks_nothing():
    interpreted = point("a", timing="not a timing (interpreter)", output_throughput=900)
    marked = mark_answers([interpreted, point("b")])
    assert [(each.best, each.pareto) for each in marked] == [(False, False), (True, True)]


def test_the_most_per_gpu_is_not_the_highest_capacity():
    text = answer(point("four", gpus=4, capacity_rps=8), point("eight", 0.02, 8, capacity_rps=12))
    assert "Most per GPU: case=four\n  What decided: its capacity per GPU is 2.00 req/s" in text
    assert "1.33 times (95%: 1.27 to 1.40)" in text
    assert "a tie of 2" in answer(
        point("a", 0.2, 4, capacity_rps=8), point("b", 0, 8, capacity_rps=12)
    )


def test_ranks_on_a_cpu_get_an_answer_each_and_none_per_gpu():
    text = answer(point("one", timing="measured"), point("three", gpus=3, timing="measured"))
    assert "Best: case=one" in text
    assert "Best: case=three" in text
    assert "GPU" not in text


def test_equal_settings_are_called_a_tie(tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED, WITH_INTERVALS, "block_size=1,16", "max_num_seqs=2,16") == 0
    assert column(tmp_path, "tied") == ["False", "True", "False", "True"]
    printed = capsys.readouterr().out
    assert "A tie: these 2 settings" in printed
    assert "Best" not in printed
    assert "a P99 rests on too few samples: 24 requests" in printed
    assert printed.count("Simulated") == 1
    assert "preemptions" not in printed


@pytest.mark.parametrize("workload", [(), (*TRACE, "workload.max_tokens=40", "repeats=3")])
def test_interval_runs_give_intervals_and_change_no_figure(workload, tmp_path):
    load = (*workload, "workload.num_requests=24")
    assert sweep(tmp_path / "with", *SIMULATED, *load, WITH_INTERVALS) == 0
    assert sweep(tmp_path / "without", *SIMULATED, *load, "repeats=1") == 0
    (row,), (plain,) = table(tmp_path / "with"), table(tmp_path / "without")
    for metric in ("output_throughput", "p99_e2el_ms", "median_tpot_ms"):
        assert 0 < float(row[f"{metric}_low"]) < float(row[metric]) < float(row[f"{metric}_high"])
        assert (plain[metric], plain[f"{metric}_low"]) == (row[metric], "")
        assert bool(row.get(f"{metric}_std")) == bool(workload)
    assert bool(row["p99_ttft_ms_low"]) != bool(workload)


def test_each_point_gets_its_paired_ratio_to_the_baseline_at_its_own_load(tmp_path, capsys):
    grid = ("policy=static,continuous", "workload.rate=20,200", WITH_INTERVALS)
    assert sweep(tmp_path, *SIMULATED, *grid) == 0
    assert sweep(tmp_path, *SIMULATED, *grid, "baseline.policy=static") == 0
    printed = capsys.readouterr().out
    assert printed.count("from an earlier run") == 4
    assert "that of the baseline" in printed
    rows = table(tmp_path)
    assert [row["is_baseline"] for row in rows] == ["True", "True", "False", "False"]
    for base, row in zip(rows[:2], rows[2:], strict=True):
        low, value, high = (float(row[f"p99_ttft_ms_ratio{end}"]) for end in ("_low", "", "_high"))
        assert value == pytest.approx(float(row["p99_ttft_ms"]) / float(base["p99_ttft_ms"]))
        assert 0 < low < value < high < 1


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ("baseline=static", "such as baseline.chunk_size=256"),
        ("baseline.polcy=static", "baseline.polcy names no setting that this sweep varies"),
        ("+baseline.policy=dynamic", "must be one of the values over which policy is swept"),
    ],
)
def test_a_wrong_baseline_is_refused_before_any_point_runs(baseline, message, tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED, "policy=static,continuous", baseline) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "points").exists()


def test_a_load_that_no_setting_serves_is_named_with_its_limit(tmp_path, capsys):
    grid = ("workload.rate=2,500", "max_num_seqs=2,4", "slo.ttft_ms=200")
    assert sweep(tmp_path, *SIMULATED, *grid) == 0
    printed = capsys.readouterr().out
    heading = "No setting meets the limits at workload.rate=500.\n"
    assert f"{heading}  max_num_seqs=4 misses slo.ttft_ms=200 (P99 is " in printed
    assert "at workload.rate=2." not in printed


def test_the_table_counts_failures_shows_what_applies_and_fits_100_columns(tmp_path, capsys):
    load = (*TRACE, "workload.num_requests=24", "workload.max_tokens=40", "num_blocks=40")
    grid = ["tensor_parallel=1,2", f"case={'a' * 90},b", "prefix_caching=true", "slo.ttft_ms=9000"]
    assert sweep(tmp_path, *SIMULATED, *load, *grid, "gpu_price=2", "interval_runs=3") == 0
    printed = capsys.readouterr().out.partition("Under each figure")[0]
    tables = [line for line in printed.splitlines() if line.startswith(" ")]
    assert max(map(len, tables)) <= 100
    assert all(header in printed for header in ("per GPU", "hit rate", "failed", "Point 4: "))
    assert int(table(tmp_path)[0]["failed"]) > 0


def test_the_bare_sweep_suits_a_gpu_and_a_named_workload_keeps_its_own_load(tmp_path):
    bare = ("executor=sim", *QUIET, "chunk_size=512")
    assert sweep(tmp_path / "bare", *bare, "workload.output_len=4") == 0
    rows = table(tmp_path / "bare")
    assert [(row["max_num_seqs"], row["completed"]) for row in rows] == [
        ("64", "1000"),
        ("256", "1000"),
    ]
    assert sweep(tmp_path / "fixed", *bare, "workload=fixed") == 0
    assert column(tmp_path / "fixed", "completed") == ["16", "16"]
    assert sweep(tmp_path / "single", "study=single", "executor=sim", *QUIET) == 0
    assert column(tmp_path / "single", "completed") == ["24"]
