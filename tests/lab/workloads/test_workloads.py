import numpy as np
import pytest

from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.prompts import estimating_encoder
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import Trace, TraceRequest


def build(name="fixed", num_requests=2000, seed=0, trace=None, encode=None, **others):
    settings = WorkloadSettings(name=name, num_requests=num_requests, **others)
    return build_workload(settings, seed=seed, vocab=256, trace=trace, encode=encode)


def input_lengths(items):
    return np.array([len(item.prompt) for item in items])


def output_lengths(items):
    return np.array([item.output_len for item in items])


def test_heavy_tail_means_hold_after_clipping():
    items = build("heavy_tail", input_len=512, output_len=256)
    inputs = input_lengths(items)
    assert inputs.mean() == pytest.approx(512, rel=0.005)
    assert inputs.min() == 32
    assert inputs.max() <= 4096
    outputs = output_lengths(items)
    assert outputs.mean() == pytest.approx(256, rel=0.005)
    assert outputs.min() == 16
    assert outputs.max() == 1024
    assert np.median(outputs) < 100
    assert abs(np.corrcoef(inputs, outputs)[0, 1]) < 0.1


def test_chat_has_its_mean_and_spread():
    items = build("chat", input_len=200, input_cv=0.5)
    assert input_lengths(items).mean() == pytest.approx(200, rel=0.02)
    assert input_lengths(items).std() == pytest.approx(100, rel=0.02)
    assert set(output_lengths(items)) == {128}


def test_a_cap_cuts_outputs():
    assert output_lengths(build("heavy_tail", max_tokens=50)).max() == 50


def test_chat_prompts_are_real_text_of_the_simulators_lengths():
    as_text = build("chat", num_requests=5, input_cv=1, encode=lambda text: list(text.encode()))
    as_noise = build("chat", num_requests=5, input_cv=1)
    assert (input_lengths(as_text) == input_lengths(as_noise)).all()
    assert (output_lengths(as_text) == output_lengths(as_noise)).all()
    for number, item in enumerate(as_text, start=1):
        assert bytes(item.prompt).startswith(f"{number}. Continue this text. ".encode())


@pytest.mark.parametrize("name", ["fixed", "chat"])
def test_a_shared_prefix_is_shared_and_the_rest_is_not(name):
    first, second = build(name, num_requests=2, shared_prefix=50, encode=estimating_encoder(256))
    assert len(first.prompt) == 128
    assert first.prompt[:50] == second.prompt[:50]
    assert first.prompt[50:54] != second.prompt[50:54]


@pytest.mark.parametrize("burstiness", [1.0, 0.25])
def test_arrival_gaps_are_gamma(burstiness):
    items = build(num_requests=20_000, rate=10, burstiness=burstiness)
    gaps = np.diff([item.arrival for item in items])
    assert gaps.mean() == pytest.approx(0.1, rel=0.05)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05)


@pytest.mark.parametrize("lengths", [input_lengths, output_lengths])
def test_lengths_follow_the_seed_and_not_the_arrivals(lengths):
    drawn = lengths(build("heavy_tail"))
    assert (drawn == lengths(build("heavy_tail", rate=5))).all()
    assert (drawn != lengths(build("heavy_tail", seed=1))).any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 10]),
        ({"time_scale": 0.5}, [0, 0.5, 5]),
        ({"rate": 2}, [0, 0.1, 1]),
        ({"concurrency": 2}, [0, 0, 0]),
    ],
)
def test_a_traces_times(settings, expected):
    requests = [TraceRequest(time, input_len=1, output_len=1) for time in (0.0, 1.0, 10.0)]
    items = build("trace", trace=Trace("Azure", requests, hash_tokens=0), **settings)
    assert [item.arrival for item in items] == pytest.approx(expected)
