"""Fitting the simulator's coefficients, and its errors against public measurements."""

import pytest

from batchline.scheduling.plan import synthetic_span
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import load_hardware, load_overhead
from batchline_lab.simulation.operators import Roofline, Work
from helpers import local_profile, rtx4090_replay
from helpers.microbench import Ceilings
from helpers.operator_tables import fit


def test_fitting_recovers_known_coefficients():
    truth = Roofline(5e-6, 4e-13, 1e-15, sharpness=3)
    works = [Work(10.0**b, 10.0**f) for b in range(4, 11) for f in range(6, 14)]
    fitted = fit([(work, truth.time(work)) for work in works])
    assert fitted.curve == pytest.approx(truth, rel=0.01, abs=0)


def test_the_rtx4090_replay_is_within_the_targets(public_data):
    card = load_hardware("rtx4090")
    means = rtx4090_replay.compare(public_data, card, load_overhead("vllm", card)).means
    assert means["tpot"][1] == pytest.approx(means["tpot"][0], rel=0.05)
    assert means["ttft"][1] == pytest.approx(means["ttft"][0], rel=0.15)


def test_local_calibration_recovers_the_step_times_it_is_given(tiny_model, monkeypatch):
    monkeypatch.setattr(local_profile, "measure_ceilings", lambda *_: Ceilings(1e9, 1e9, 1e10))
    calibration = local_profile.Calibration(tiny_model)
    calibration.time_round()
    assert all(len(seconds) == 1 for seconds in calibration.seconds)
    tokens = [sum(len(span.tokens) for span in plan.spans) for plan in calibration.plans]
    calibration.seconds = [[0.002 + 1e-5 * count] for count in tokens]
    profile = calibration.fit()
    model = CostModel(calibration.executor.spec, profile, load_overhead("vllm", profile))
    assert model.step([synthetic_span(0, 300)]).seconds == pytest.approx(0.005, rel=0.03)
