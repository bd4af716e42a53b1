import numpy as np
import pytest

from batchline_lab.sweep.settings import WorkloadSettings
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.prompts import estimating_encoder
from batchline_lab.workloads.traces import Row, Trace


def build(name="fixed", seed=0, trace=None, encoder=None, **settings):
    return build_workload(
        WorkloadSettings(name=name, **{"num_requests": 2000} | settings), seed, 256, trace, encoder
    )


def lengths(items):
    return np.array([(len(item.prompt), item.output_len) for item in items])


def test_heavy_tail_means_hold_after_clipping():
    drawn = lengths(build("heavy_tail", input_len=512, output_len=256))
    assert drawn.mean(0) == pytest.approx([512, 256], rel=0.005)
    assert (
        drawn.min(0).tolist() == [32, 16]
        and drawn[:, 0].max() <= 4096
        and drawn[:, 1].max() == 1024
    )
    assert np.median(drawn[:, 1]) < 100 and abs(np.corrcoef(drawn.T)[0, 1]) < 0.1


def test_chat_has_its_mean_and_spread_and_a_cap_cuts_outputs():
    drawn = lengths(build("chat", input_len=200, input_cv=0.5))
    assert (drawn[:, 0].mean(), drawn[:, 0].std()) == pytest.approx((200, 100), rel=0.02) and set(
        drawn[:, 1]
    ) == {128}
    assert lengths(build("heavy_tail", max_tokens=50))[:, 1].max() == 50


def test_chat_prompts_are_real_text_of_the_simulators_lengths():
    items = build(
        "chat", num_requests=5, input_cv=1, encoder=lambda: lambda text: list(text.encode())
    )
    assert (lengths(items) == lengths(build("chat", num_requests=5, input_cv=1))).all()
    assert all(
        bytes(item.prompt).startswith(f"{n}. Continue this text. ".encode())
        for n, item in enumerate(items, 1)
    )


@pytest.mark.parametrize("name", ["fixed", "chat"])
def test_a_shared_prefix_is_shared_and_the_rest_is_not(name):
    a, b = (
        item.prompt
        for item in build(
            name, num_requests=2, shared_prefix=50, encoder=lambda: estimating_encoder(256)
        )
    )
    assert a[:50] == b[:50] and a[50:54] != b[50:54] and len(a) == 128


@pytest.mark.parametrize("burstiness", [1.0, 0.25])
def test_arrival_gaps_are_gamma(burstiness):
    gaps = np.diff(
        [item.arrival for item in build(num_requests=20_000, rate=10, burstiness=burstiness)]
    )
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx(
        (0.1, burstiness**-0.5), rel=0.05
    )


def test_lengths_follow_the_seed_and_not_the_arrivals():
    same, faster, other = (
        lengths(build("heavy_tail", **x)) for x in ({}, {"rate": 5}, {"seed": 1})
    )
    assert (same == faster).all() and (same != other).any()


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
    trace = Trace("Azure", [Row(time, 1, 1) for time in (0.0, 1.0, 10.0)], 0)
    assert [item.arrival for item in build("trace", trace=trace, **settings)] == pytest.approx(
        expected
    )
