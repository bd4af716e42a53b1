import pytest

from support.fake_executor import drain, fake_engine, members, submit


def run_a_short_and_a_long(**settings):
    """The filler in each step, and when each request's tokens were released."""
    engine = fake_engine(policy="static", **settings)
    short = submit(engine, 2, 2)
    long = submit(engine, 6, 5)
    filler = [
        sum(len(span.tokens) - span.useful for span in step.plan.spans) for step in drain(engine)
    ]
    return filler, list(short.token_times), list(long.token_times)


def test_prompts_are_padded_finished_requests_ride_and_results_wait():
    assert run_a_short_and_a_long() == ([4, 0, 1, 1, 1], [5, 5], [5] * 5)


def test_padding_can_be_turned_off_alone():
    assert run_a_short_and_a_long(pad_batches=False) == ([0] * 5, [5, 5], [5] * 5)


def test_streaming_can_be_turned_on_alone():
    assert run_a_short_and_a_long(stream_early=True) == ([4, 0, 1, 1, 1], [1, 2], [1, 2, 3, 4, 5])


def test_a_rider_gives_up_its_blocks_before_a_live_request_is_preempted():
    engine = fake_engine(policy="static", num_blocks=3)
    submit(engine, 4, 1)
    live = submit(engine, 4, 8)
    steps = drain(engine)
    assert live.preemptions == 0
    assert members(steps[-1]) == [live.id]


def test_static_waits_for_a_full_batch_or_the_end_of_the_input():
    engine = fake_engine(policy="static", max_num_seqs=2)
    submit(engine, 1, 1)
    engine.clock.wait_until(1000)
    assert engine.step(more_arrivals=True) is None
    submit(engine, 1, 1)
    submit(engine, 1, 1)
    assert members(engine.step(more_arrivals=True)) == [0, 1]
    assert engine.step(more_arrivals=True) is None
    assert members(engine.step(more_arrivals=False)) == [2]


def test_dynamic_waits_for_a_full_batch_or_50_ms():
    engine = fake_engine(policy="dynamic", max_num_seqs=2)
    submit(engine, 1, 1)
    assert drain(engine)[0].start == pytest.approx(0.05)
    submit(engine, 1, 1)
    submit(engine, 1, 1)
    assert members(engine.step(more_arrivals=True)) == [1, 2]
