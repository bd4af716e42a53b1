"""Planning ahead changes when things happen, and no token."""

import random
from collections import Counter

import pytest

from support.fake_executor import drain, expected_output, fake_engine, members, submit

CONTEXT = 24
POLICIES = (
    {"policy": "continuous"},
    {"policy": "continuous", "prefill_first": True},
    {"policy": "static"},
    {"policy": "static", "pad_batches": False},
    {"policy": "dynamic", "stream_early": True},
)


def interrupt(*_):
    raise KeyboardInterrupt


def interrupt_step(engine, owner, method):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, interrupt)
        try:
            return engine.step()
        except KeyboardInterrupt:
            return None


def play(seed, policy, overlap):
    """Random arrivals, stops, aborts and interruptions, in a pool that is too small."""
    draw = random.Random(seed)
    engine = fake_engine(
        overlap=overlap,
        max_model_len=CONTEXT,
        block_size=draw.randint(1, 4),
        num_blocks=draw.randint(3, 14),
        chunk_size=draw.choice([None, 2, 5, 9]),
        max_num_seqs=draw.randint(1, 5),
        kv_admission=draw.choice(["paged", "paged", "reserve"]),
        prefix_caching=draw.random() < 0.5,
        **policy,
    )
    scheduler = engine.scheduler
    requests = []
    steps = []
    collected = []
    for _ in range(30):
        move = draw.random()
        if move < 0.3 or not requests:
            prompt = draw.choices([0, 1], k=draw.randint(1, 8))
            stop_token = draw.choice([None, draw.randrange(5)])
            requests.append(submit(engine, prompt, draw.randint(1, 14), stop_token))
        elif move < 0.36:
            request = draw.choice(requests)
            if not request.finish_reason:
                scheduler.abort(request)
                collected += scheduler.collect(engine.clock.now())
        elif move < 0.39:
            steps.append(interrupt_step(engine, engine.executor, "submit"))
        elif move < 0.42:
            steps.append(interrupt_step(engine, scheduler, "commit"))
        else:
            steps.append(engine.step(more_arrivals=draw.random() < 0.3))
    steps = [step for step in steps if step] + drain(engine)

    reported = Counter(collected)
    for step in steps:
        reported.update(step.updated)
        assert 0 < step.plan.load.running <= scheduler.config.max_num_seqs
    for request in requests:
        assert request.output == expected_output(request.prompt, len(request.output))
        if request.finish_reason not in ("aborted", "rejected"):
            assert len(request.token_times) == len(request.output)
            assert reported[request] == (1 if holds_tokens_back(engine) else len(request.output))
    return requests, steps


def holds_tokens_back(engine):
    return engine.scheduler.hooks.policy.whole_batches and not engine.scheduler.config.stream_early


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_the_same_tokens_through_stops_aborts_interruptions_and_preemption(policy):
    seen = Counter()
    for seed in range(100):
        plain, _ = play(seed, policy, overlap=False)
        ahead, steps = play(seed, policy, overlap=True)
        for one, other in zip(plain, ahead, strict=True):
            if "aborted" not in (one.finish_reason, other.finish_reason):
                assert (other.output, other.finish_reason) == (one.output, one.finish_reason), seed
            seen[other.finish_reason] += 1
            seen["preempted"] += other.preemptions
        seen["withdrawn"] += sum(len(step.withdrawn) for step in steps)
    for event in ("stop", "length", "aborted", "kv_exhausted", "preempted", "withdrawn"):
        assert seen[event] > 5, event


def test_the_next_step_is_submitted_before_this_one_is_committed():
    engine = fake_engine(overlap=True)
    request = submit(engine, 3, 3)
    engine.step()
    assert (len(request.output), engine.executor.busy_until) == (1, 2)
    assert len(drain(engine)) == 2
    assert list(request.token_times) == [1, 2, 3]


def test_a_step_that_a_stop_made_needless_is_still_work():
    engine = fake_engine(overlap=True)
    request = submit(engine, [1], 9, stop_token=expected_output([1], 1)[0])
    assert engine.step().updated == [request]
    assert engine.has_work() and engine.seconds_until_work(more_arrivals=True) == 0
    last = engine.step()
    assert (last.updated, last.withdrawn) == ([], {request.id})
    assert not engine.has_work()


def test_a_discarded_step_is_waited_for_and_planned_again():
    engine = fake_engine(overlap=True)
    request = submit(engine, [1, 2], 4)
    engine.step()
    engine.discard_step_in_flight()
    assert engine.clock.now() == engine.executor.busy_until == 2
    assert len(drain(engine)) == 3
    assert request.output == expected_output([1, 2], 4)


def test_nobody_is_evicted_for_blocks_that_the_step_in_flight_frees():
    engine = fake_engine(overlap=True, num_blocks=2)
    growing = submit(engine, 4, 3)
    ending = submit(engine, 4, 1)
    assert [members(step) for step in drain(engine)] == [[0, 1], [0], [0]]
    assert growing.preemptions == ending.preemptions == 0


def test_a_padded_batch_is_the_same_rectangle():
    def shapes(overlap):
        engine = fake_engine(overlap=overlap, policy="static", chunk_size=8)
        for prompt, output in [(2, 2), (7, 6), (4, 4)]:
            submit(engine, prompt, output)
        return [
            (sorted((span.request_id, span.start, span.end) for span in step.plan.spans), load)
            for step in drain(engine)
            for load in [(step.plan.load.running, step.plan.load.finished_rows)]
        ]

    assert shapes(overlap=True) == shapes(overlap=False)


def test_time_between_calls_counts_for_the_step_in_flight():
    engine = fake_engine(overlap=True)
    submit(engine, 1, 4)
    durations = []
    while step := engine.step():
        durations.append(step.duration_s)
        engine.clock.wait_until(engine.clock.now() + 0.25)
    assert durations == [1, 1, 1, 1]
