"""Fitting a profile to steps of our own engine."""

import pytest

from batchline.scheduling.plan import synthetic_span
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import load_overhead
from calibration import local_profile
from harness.timing import Ceilings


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
