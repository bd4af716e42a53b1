"""The scheduler's behaviour, and faults that have shipped in other schedulers."""

import pytest

from batchline.checks import SettingError
from batchline.engine import Executed
from support.fake_executor import drain, expected_output, fake_engine, submit

POLICIES = ("continuous", "dynamic", "static")


def members(step):
    return [span.request for span in step.plan.spans]


@pytest.mark.parametrize(("policy", "joins_at"), [("continuous", 11), ("static", 501)])
def test_a_request_that_ends_at_step_10_is_replaced_at_step_11_unless_batches_are_static(
    policy, joins_at
):
    engine = fake_engine(num_blocks=40, block_size=128, max_num_seqs=8, policy=policy)
    engine.executor.run = lambda plan: Executed([0 for span in plan.spans if span.samples])
    requests = [submit(engine, 4, count) for count in [10, 500, *[50] * 18]]
    steps = drain(engine)
    assert (
        next(number for number, step in enumerate(steps, 1) if requests[8] in members(step))
        == joins_at
    )


def test_a_long_prompt_is_chunked_and_decodes_never_stall():
    engine = fake_engine(chunk_size=8)
    decoding, long = submit(engine, 2, 20), submit(engine, 30, 1)
    steps = drain(engine)
    assert [[span.length for span in step.plan.spans] for step in steps[:5]] == [
        [2, 6],
        [1, 7],
        [1, 7],
        [1, 7],
        [1, 3],
    ]
    assert list(decoding.token_times) == list(range(1, 21))
    assert list(long.token_times) == [5]  # the first real token, not the first chunk


def test_prefill_first_stalls_decodes():
    engine = fake_engine(chunk_size=8, prefill_first=True)
    decoding = submit(engine, 2, 3)
    engine.step()
    submit(engine, 16, 1)
    drain(engine)
    assert list(decoding.token_times) == [1, 4, 5]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prompt_beyond_the_pool_is_rejected_and_the_next_is_served(policy):
    engine = fake_engine(num_blocks=2, policy=policy)
    large, small = submit(engine, 9, 1), submit(engine, 1, 3)
    drain(engine)
    assert (large.finish_reason, large.error) == (
        "rejected",
        "the prompt's 9 tokens exceed the KV pool's 8",
    )
    assert small.output == expected_output([7], 3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kv_admission", ["paged", "reserve"])
def test_a_lone_request_that_outgrows_the_pool_ends_with_a_reason(policy, kv_admission):
    engine = fake_engine(num_blocks=2, policy=policy, kv_admission=kv_admission)
    request = submit(engine, 5, 100)
    drain(engine)
    assert (request.finish_reason, len(request.output)) == ("kv_exhausted", 4)
    assert "KV pool of 8" in request.error


def test_a_prompt_that_does_not_fit_yet_waits_without_cycling():
    engine = fake_engine(num_blocks=4, chunk_size=4)
    submit(engine, 1, 4)
    waiting = submit(engine, 16, 1)
    steps = drain(engine)
    assert waiting.finish_reason == "length" and sum(step.plan.preemptions for step in steps) == 0


def test_preemption_just_past_a_block_loses_and_repeats_no_token():
    engine = fake_engine(num_blocks=3)
    requests = [submit(engine, [index] * 4, 5) for index in range(2)]
    steps = drain(engine)
    assert requests[1].preemptions == 1 and steps[1].plan.preemptions == 1
    assert [request.output for request in requests] == [
        expected_output([index] * 4, 5) for index in range(2)
    ]
    assert sum(span.recomputed for step in steps for span in step.plan.spans) == 4
    assert requests[1].token_times[0] == 1


def test_an_eviction_skips_no_runnable_request():
    engine = fake_engine(num_blocks=3)
    first, second, third = submit(engine, 4, 3), submit(engine, 1, 3), submit(engine, 1, 3)
    engine.step()
    assert members(engine.step()) == [first, second] and third.preemptions == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_every_running_request_progresses_when_chunks_are_smaller_than_the_batch(policy):
    engine = fake_engine(chunk_size=2, max_num_seqs=8, policy=policy)
    requests = [submit(engine, 3, 4 + index) for index in range(8)]
    assert all(sum(span.length for span in step.plan.spans) <= 2 for step in drain(engine))
    assert [len(request.output) for request in requests] == list(range(4, 12))


@pytest.mark.parametrize(
    ("steps", "victim", "computed"),
    [(0, 0, 0), (1, 1, 2), (3, 0, 6), (6, 1, 0)],
    ids=["waiting", "mid-chunk", "decoding", "preempted"],
)
def test_abort_returns_every_block(steps, victim, computed):
    engine = fake_engine(num_blocks=4, chunk_size=6)
    requests = [submit(engine, 4, 9), submit(engine, 5, 9)]
    for _ in range(steps):
        engine.step()
    assert requests[victim].num_computed == computed and (requests[1].preemptions > 0) == (
        steps == 6
    )
    engine.scheduler.abort(requests[victim])
    drain(engine)
    assert (requests[victim].finish_reason, requests[1 - victim].finish_reason) == (
        "aborted",
        "length",
    )


@pytest.mark.parametrize(
    ("kv_admission", "running"), [("paged", 8), ("reserve", 4), ("reserve_max", 2)]
)
def test_kv_admission_decides_how_many_run(kv_admission, running):
    engine = fake_engine(num_blocks=8, max_model_len=16, kv_admission=kv_admission)
    for _ in range(10):
        submit(engine, 3, 5)
    steps = drain(engine)
    assert (steps[0].plan.running, steps[0].plan.live_tokens, steps[0].plan.blocks_in_use) == (
        running,
        3 * running,
        8,
    )
    assert any(step.plan.preemptions for step in steps) == (kv_admission == "paged")


def test_a_pool_below_one_maximum_reservation_is_refused():
    with pytest.raises(
        SettingError, match="needs 100 tokens for one request, but the pool holds 32"
    ):
        fake_engine(num_blocks=8, max_model_len=100, kv_admission="reserve_max")


class TestWholeBatches:
    def run(self, **settings):
        engine = fake_engine(policy="static", **settings)
        short, long = submit(engine, 2, 2), submit(engine, 6, 5)
        filler = [sum(span.filler for span in step.plan.spans) for step in drain(engine)]
        return filler, list(short.token_times), list(long.token_times)

    def test_prompts_are_padded_finished_rows_ride_and_results_wait(self):
        assert self.run() == ([4, 0, 1, 1, 1], [5, 5], [5] * 5)

    def test_padding_can_be_turned_off_alone(self):
        assert self.run(pad_batches=False) == ([0] * 5, [5, 5], [5] * 5)

    def test_streaming_can_be_turned_on_alone(self):
        assert self.run(stream_early=True) == ([4, 0, 1, 1, 1], [1, 2], [1, 2, 3, 4, 5])

    def test_static_waits_for_a_full_batch_or_the_end_of_the_input(self):
        engine = fake_engine(policy="static", max_num_seqs=2)
        submit(engine, 1, 1)
        engine.clock.wait_until(1000)
        assert engine.step(more_arrivals=True) is None
        submit(engine, 1, 1), submit(engine, 1, 1)
        assert len(engine.step(more_arrivals=True).plan.spans) == 2
        assert engine.step(more_arrivals=True) is None and engine.step(more_arrivals=False)

    def test_dynamic_waits_for_a_full_batch_or_50_ms(self):
        engine = fake_engine(policy="dynamic", max_num_seqs=2)
        submit(engine, 1, 1)
        assert drain(engine)[0].start == pytest.approx(0.05)
        submit(engine, 1, 1), submit(engine, 1, 1)
        assert engine.step(more_arrivals=True)


class TestPrefixCaching:
    def test_the_same_whole_blocks_twice_still_compute_a_token(self):
        engine = fake_engine(prefix_caching=True)
        submit(engine, 12, 1), drain(engine)
        second = submit(engine, 12, 2)
        plan = drain(engine)[0].plan
        assert (plan.prefix_hit_tokens, plan.spans[0].start, plan.spans[0].length) == (8, 8, 4)
        assert second.output == expected_output([7] * 12, 2)

    def test_no_block_is_shared_before_its_keys_exist(self):
        engine = fake_engine(prefix_caching=True)
        submit(engine, 9, 3), submit(engine, 9, 3)
        assert engine.step().plan.prefix_hit_tokens == 0
        submit(engine, 9, 3)
        plan = engine.step().plan
        assert (plan.prefix_hit_tokens, plan.blocks_in_use) == (8, 7)

    def test_a_preempted_request_resumes_onto_its_own_blocks(self):
        engine = fake_engine(num_blocks=5, prefix_caching=True, chunk_size=16)
        submit(engine, [1] * 4, 2)
        victim = submit(engine, [2] * 12, 3)
        resumed = drain(engine)[2].plan.spans[0]
        assert victim.preemptions == 1 and (resumed.request, resumed.start, resumed.length) == (
            victim,
            12,
            1,
        )

    def test_the_least_recently_used_prefix_is_evicted(self):
        engine, hits = fake_engine(num_blocks=3, prefix_caching=True), []
        for token in (1, 2, 1, 3, 1, 2):
            submit(engine, [token] * 5, 1)
            hits.append(drain(engine)[0].plan.prefix_hit_tokens)
        assert hits == [0, 0, 4, 0, 4, 0]

    def test_equal_blocks_after_different_prefixes_are_not_shared(self):
        engine = fake_engine(prefix_caching=True)
        for prompt in ([1] * 4 + [5] * 5, [2] * 4 + [6] * 5):
            submit(engine, prompt, 1), drain(engine)
        submit(engine, [2] * 4 + [5] * 5, 1)
        assert drain(engine)[0].plan.prefix_hit_tokens == 4


def test_the_documented_policy_serves_the_shortest_prompt_first():
    engine = fake_engine(
        max_num_seqs=1, policy="docs/examples/shortest_prompt_first.py:ShortestPromptFirst"
    )
    for length in (9, 2, 5):
        submit(engine, length, 1)
    assert [step.plan.spans[0].length for step in drain(engine)] == [2, 5, 9]
