"""Blocks behind a window go back to the pool. The fake executor checks every key that is seen."""

import random
from dataclasses import replace

import pytest

from batchline.spec.loading import load_spec
from batchline.spec.memory import cache_layout
from support.fake_executor import drain, expected_output, fake_engine, submit


def with_windows(windows):
    spec = load_spec("mistralai/Mistral-7B-v0.1", prefer_built_in=True)
    layer = spec.layers[0]
    layers = [replace(layer, attention=replace(layer.attention, window=each)) for each in windows]
    return replace(spec, layers=tuple(layers))


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        ([None] * 4, (None,)),
        ([8] * 4, (8,)),
        ([8, None] * 12, (None, 8)),
        ([None] * 21 + [8] * 7, (None, None, None, 8)),
        ([None] * 5 + [8] * 17, (None, 8, 8, 8)),  # one rides with the full ones; two are padding
        ([None] * 35 + [8], (None,)),
    ],
)
def test_layers_are_dealt_into_equal_groups(layers, groups):
    layout = cache_layout(with_windows(layers), free_behind_window=True)
    assert layout.windows == groups
    assert len(set(layout.places)) == len(layers)
    for window, place in zip(layers, layout.places, strict=True):
        assert layout.windows[place.group] in (None, window)
    assert cache_layout(with_windows(layers), free_behind_window=False).windows == (None,)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("chunk_size", [8, 256, None])  # the last two do not fit the pool
def test_a_windowed_request_outgrows_the_pool_many_times(chunk_size, overlap):
    engine = fake_engine(num_blocks=4, windows=(6,), chunk_size=chunk_size, overlap=overlap)
    request = submit(engine, list(range(90)), 70)
    steps = drain(engine)
    assert request.output == expected_output(request.prompt, 70)
    assert request.preemptions == 0
    assert steps[-1].plan.load.blocks_in_use <= 3


def test_with_half_the_layers_windowed_the_full_ones_get_what_is_freed():
    engine = fake_engine(num_blocks=20, windows=(None, 6), chunk_size=8)
    assert engine.scheduler.limits.capacity == (2 * 20 - 3) * 4
    request = submit(engine, 30, 500)
    drain(engine)
    assert (request.finish_reason, request.num_tokens) == ("kv_exhausted", 149)


def test_more_requests_run_at_once():
    def max_running(windows):
        engine = fake_engine(num_blocks=40, windows=windows, chunk_size=16)
        for _ in range(16):
            submit(engine, 60, 60)
        return max(step.plan.load.running for step in drain(engine))

    assert (max_running((None,)), max_running((None, 6))) == (2, 4)
    assert max_running((6,)) >= 10


def test_a_prefix_is_found_though_its_early_windowed_blocks_are_gone():
    engine = fake_engine(num_blocks=14, windows=(None, 6), chunk_size=8, prefix_caching=True)
    prompt = list(range(81))  # 21 full blocks of 28, so the other table reuses its own
    submit(engine, prompt, 1)
    drain(engine)
    again = submit(engine, prompt, 3)
    assert drain(engine)[0].plan.load.prefix_hit_tokens == 80
    assert again.output == expected_output(prompt, 3)

    early = submit(engine, [*prompt[:20], 0], 3)  # but not at a point whose window is gone
    assert drain(engine)[0].plan.load.prefix_hit_tokens == 0
    assert early.output == expected_output(early.prompt, 3)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("windows", [(5,), (None, 3), (None, 9, 2)])
def test_reserving_still_never_preempts(windows, overlap):
    draw = random.Random(0)
    settings = {"kv_admission": "reserve", "chunk_size": 7, "overlap": overlap}
    engine = fake_engine(num_blocks=16, windows=windows, **settings)
    requests = [submit(engine, draw.randint(1, 30), draw.randint(1, 30)) for _ in range(60)]
    drain(engine)
    assert {(each.finish_reason, each.preemptions) for each in requests} == {("length", 0)}
