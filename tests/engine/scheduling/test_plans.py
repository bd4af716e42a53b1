"""A plan is a value, and what it scheduled can be kept, rolled back or withdrawn."""

import copy

import pytest

from batchline.scheduling import Policy
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.hooks import Hooks
from batchline.scheduling.kv_cache import KvCacheManager
from batchline.scheduling.plan import UNKNOWN, SpanResult
from batchline.scheduling.scheduler import Scheduler
from support.fake_executor import (
    FakeEngine,
    FakeExecutor,
    drain,
    expected_output,
    fake_engine,
    members,
    submit,
)


def plan_and_submit(engine):
    plan = engine.scheduler.plan(engine.clock.now())
    return plan, engine.executor.submit(plan)


def commit(engine, plan, submission):
    return engine.scheduler.commit(plan, submission.result().results, engine.clock.now())


def engine_with(scheduler_type, executor_type=FakeExecutor, num_blocks=64, **settings):
    config = SchedulerConfig(block_size=4, **settings)
    scheduler = scheduler_type(
        config, Hooks(Policy, config), KvCacheManager(config, num_blocks), max_model_len=1000
    )
    return FakeEngine(scheduler, executor_type=executor_type)


def test_a_plan_stays_as_it_was_and_only_its_commit_gives_a_request_results():
    engine = fake_engine()
    request = submit(engine, [1, 2, 3], 9)
    plan, submission = plan_and_submit(engine)
    original = copy.deepcopy(plan)
    submission.result()
    assert (request.num_scheduled, request.num_computed, request.output) == (3, 0, [])
    commit(engine, plan, submission)
    assert (request.num_scheduled, request.num_computed, len(request.output)) == (3, 3, 1)
    drain(engine)
    assert plan == original


def test_a_token_is_scheduled_before_it_is_known_but_not_past_the_last():
    engine = fake_engine()
    request = submit(engine, [1, 2, 3], 2)
    first = plan_and_submit(engine)
    second = plan_and_submit(engine)
    assert second[0].spans[0].tokens == (UNKNOWN,)
    commit(engine, *first)
    assert engine.scheduler.plan(engine.clock.now()).spans == ()
    commit(engine, *second)
    assert request.output == expected_output([1, 2, 3], 2)


@pytest.mark.parametrize("ending", ["stop", "aborted"])
def test_a_span_planned_for_a_request_that_then_ends_is_ignored(ending):
    engine = fake_engine()
    (first_token,) = expected_output([1], 1)
    request = submit(engine, [1], 9, stop_token=first_token if ending == "stop" else None)
    first = plan_and_submit(engine)
    second = plan_and_submit(engine)
    commit(engine, *first)
    engine.scheduler.abort(request)
    assert commit(engine, *second) == []
    assert (request.output, request.finish_reason) == ([first_token], ending)
    assert engine.scheduler.pool.num_in_use == 0


def test_an_eviction_withdraws_a_span_from_a_submitted_plan():
    engine = fake_engine(num_blocks=2)
    older = submit(engine, [1] * 4, 3)
    victim = submit(engine, [2] * 4, 3)
    first = plan_and_submit(engine)
    second = plan_and_submit(engine)
    assert victim.preemptions == 1
    assert commit(engine, *first) == [older]
    commit(engine, *second)
    assert (victim.num_scheduled, victim.num_computed, victim.output) == (0, 0, [])
    drain(engine)
    assert victim.output == expected_output([2] * 4, 3)


class EvictsTheOldest(Scheduler):
    def _victim(self):
        return next(iter(self.running))


def test_an_eviction_withdraws_a_span_from_the_plan_being_made():
    engine = engine_with(EvictsTheOldest, num_blocks=2)
    victim = submit(engine, [1], 4)
    growing = submit(engine, [2] * 4, 2)
    engine.step()
    assert members(engine.step()) == [growing.id]
    drain(engine)
    assert victim.preemptions == 1
    assert victim.output == expected_output([1], 4)


class Drafts(Scheduler):
    """Follows each span that samples with two right draft tokens and a wrong one."""

    def _continue_all(self, pending):
        self._continue(pending, list(self.running))

    def _schedule(self, pending, request):
        if not self._grow(pending, request, request.num_tokens + 3):
            return
        span = request.schedule(request.num_tokens - request.num_scheduled)
        right = expected_output(request.tokens(0, request.num_tokens), 2)
        span = span._replace(tokens=(*span.tokens, *right, 99))
        pending.add(request, span._replace(positions=range(span.start, span.end)))


class VerifiesDrafts(FakeExecutor):
    def result_of(self, span, sampled):
        last = span.sample_at
        while span.tokens[last + 1 : last + 2] == (sampled[last],):
            last += 1
        tokens = sampled[span.sample_at : last + 1]
        return SpanResult(tokens, logprobs=[{token: 0.0} for token in tokens])


def test_commit_keeps_the_accepted_drafts_and_rolls_back_the_rest():
    engine = engine_with(Drafts, VerifiesDrafts, prefix_caching=True)
    request = submit(engine, [1, 2, 3, 4, 5], 8)
    engine.step()
    assert len(request.output) == 3
    assert request.num_computed == request.num_scheduled == 7
    drain(engine)
    assert request.output == expected_output(request.prompt, 8)  # cut short inside a result
    assert request.logprobs == [{token: 0.0} for token in request.output]
    assert list(request.token_times) == [1, 1, 1, 2, 2, 2, 3, 3]

    # The rejected token in the second block's last slot was never offered to others.
    again = submit(engine, [*request.prompt, *request.output], 1)
    assert drain(engine)[0].plan.load.prefix_hit_tokens == 12
    assert again.output == expected_output(again.prompt, 1)


def test_a_result_with_no_token_has_the_last_one_computed_again():
    engine = fake_engine()
    request = submit(engine, [1, 2, 3], 2)
    plan, _ = plan_and_submit(engine)
    assert engine.scheduler.commit(plan, [SpanResult()], now=1) == []
    assert drain(engine)[0].plan.spans[0].tokens == (3,)
    assert request.output == expected_output([1, 2, 3], 2)


@pytest.mark.parametrize("policy", ["continuous", "static"])
@pytest.mark.parametrize("steps_before", range(4))
def test_a_step_that_is_interrupted_is_planned_again(policy, steps_before, monkeypatch):
    def interrupt(plan):
        raise KeyboardInterrupt

    engine = fake_engine(policy=policy, chunk_size=6)
    requests = [submit(engine, [1, 2], 4), submit(engine, [3] * 9, 4)]
    for _ in range(steps_before):
        engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.executor, "submit", interrupt)
        engine.step()
    drain(engine)
    for request in requests:
        assert request.output == expected_output(request.prompt, 4)
