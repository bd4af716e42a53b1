"""The fits of curves and overheads, and the errors that are reported of it."""

import numpy as np
import pytest

from batchline_lab.simulation.expected_error import VALIDATION, Validation
from batchline_lab.simulation.fitting.curves import fit, fit_paging
from batchline_lab.simulation.fitting.overheads import OverheadFit
from batchline_lab.simulation.fitting.published_runs import predict, read_runs, schedule_runs
from batchline_lab.simulation.hardware import ENGINES, load_hardware, load_overhead
from batchline_lab.simulation.operators import Roofline, Work
from batchline_lab.simulation.validation import left_out, replays
from support.sweeps import ROOT, table

OVERHEADS = [load_overhead(engine, load_hardware("h100")) for engine in ENGINES]


@pytest.fixture(scope="module")
def runs(public_data):
    """The smallest of each GPU, model and engine."""
    published = sorted(read_runs(public_data), key=lambda run: -run.concurrency * run.output_len)
    smallest = {(run.hardware, run.known_model, run.engine, run.load): run for run in published}
    return schedule_runs(public_data, list(smallest.values()))


def predicted(runs):
    profiles = {run.published.hardware: load_hardware(run.published.hardware) for run in runs}
    return list(predict(runs, profiles, dict(zip(ENGINES, OVERHEADS, strict=True))))


def test_the_fit_adds_overheads_as_the_cost_model_does(runs):
    by_fit = OverheadFit(runs).predict(OVERHEADS).T
    np.testing.assert_allclose(by_fit, predicted(runs), rtol=0.005)


def test_a_prediction_is_the_sweep_commands(runs, public_data):
    (run,) = (run for run in runs if run.published.hardware == "b200")
    assert predicted([run])[0] == pytest.approx(replays.swept(run.published, public_data), rel=0.01)


def test_no_measurement_of_a_left_out_model_reaches_its_prediction(runs):
    def predictions(runs):
        errors = left_out.left_out_errors(runs, OverheadFit(runs))
        by_model = [error for error in errors if error.left_out == "model"]
        return {error.model: error.predicted_ms for error in by_model}

    def slowed(run):
        if run.published.known_model.name != "llama3-70b":
            return run
        measured = run.published.model_dump(include={"tpot_ms", "ttft_ms"}, exclude_none=True)
        slower = {name: 1.2 * value for name, value in measured.items()}
        return run._replace(published=run.published.model_copy(update=slower))

    known = [run for run in runs if run.published.has_known_protocol]
    before = predictions(known)
    after = predictions([slowed(run) for run in known])
    assert after["llama3-70b"] == before["llama3-70b"]
    assert after["minimax-m2.5"] != before["minimax-m2.5"]


def test_results_quote_the_errors_of_the_papers_table():
    rows = table(ROOT / "paper/tables", "simulator_left_out.csv")
    found = {row["key"]: float(row["value"]) / 100 for row in rows}
    cases = Validation.model_validate_json(VALIDATION.read_bytes()).cases
    case = next(case for case in cases if (case.engine, case.overlap) == ("vllm", True))
    for quoted, key in ((case.tpot.median, "known_tpot"), (case.ttft.median, "ttft")):
        worse = max(found[f"{scheme}.{key}.p50_error"] for scheme in ("model", "card"))
        assert quoted == pytest.approx(worse, abs=0.002)


def test_the_a100s_paging_is_the_sweeps(public_data):
    assert load_hardware("a100").paging == pytest.approx(fit_paging(public_data), rel=0.01, abs=0)


def test_fitting_recovers_known_coefficients():
    truth = Roofline(5e-6, 4e-13, 1e-15, sharpness=3)
    works = [Work(10.0**b, 10.0**f) for b in range(4, 11) for f in range(6, 14)]
    fitted = fit([(work, truth.time(work)) for work in works])
    assert fitted.curve == pytest.approx(truth, rel=0.01, abs=0)


def test_the_rtx4090_replay_is_within_the_targets(public_data):
    means = replays.compare_rtx4090(public_data).means
    assert means["tpot"][1] == pytest.approx(means["tpot"][0], rel=0.05)
    assert means["ttft"][1] == pytest.approx(means["ttft"][0], rel=0.15)


def test_runs_share_their_steps_only_where_each_alone_has_the_same(public_data):
    """These differ in their engine, model and GPU, and some in their pool or their mode."""
    alike = [
        run
        for run in read_runs(public_data)
        if (run.concurrency, run.input_len, run.output_len) == (16, 128, 128)
    ]
    together = schedule_runs(public_data, alike)
    assert 1 < len({id(run.kinds) for run in together}) < len(together)
    for run in together:
        (alone,) = schedule_runs(public_data, [run.published])
        np.testing.assert_equal(tuple(run[2:]), tuple(alone[2:]))
