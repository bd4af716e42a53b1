"""Speculation on the fake executor, which checks every key that a step reads."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.engine import VirtualClock
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import Lookahead, Plan, SpanResult, synthetic_span
from batchline.speculation.drafters import ModelDrafter, NgramDrafter
from batchline.speculation.trees import DraftStats, verify, with_draft_tokens
from support.fake_executor import FakeEngine, FakeExecutor, drain, expected_output, submit


class OftenRight(FakeExecutor):
    """A draft model. Where its sample is wrong, the right token is among its alternatives."""

    def __init__(self, block_size, right):
        super().__init__(block_size, VirtualClock(), step_s=0)
        self.right = right
        self.draw = random.Random(0)

    def result_of(self, span, sampled):
        truths = super().result_of(span, sampled).tokens
        tokens = [each if self.draw.random() < self.right else each + 1 for each in truths]
        if span.params.logprobs is None:
            return SpanResult(tokens)
        return SpanResult(tokens, [dict.fromkeys([tokens[0], 9, truths[0]], 0.0)])


def speculating(kind, right=1.0, num_blocks=64, windows=(None,), block_size=4, **others):
    config = EngineConfig(speculation=kind, draft_model="any", block_size=block_size, **others)
    windows = windows if config.frees_blocks else (None,)
    engine = FakeEngine(make_scheduler(config, num_blocks, 60, windows), windows=windows)
    engine.drafter = NgramDrafter(config.draft_branches)
    if kind == "draft":
        engine.drafter = ModelDrafter(OftenRight(block_size, right), config.draft_branches)
    return engine


REQUEST = st.tuples(
    st.lists(st.integers(0, 2), min_size=1, max_size=12),
    st.integers(1, 40),
    st.none() | st.none() | st.integers(0, 4),
)


@settings(max_examples=150)
@given(
    options=st.fixed_dictionaries(
        {
            "kind": st.sampled_from(["ngram", "draft"]),
            "right": st.sampled_from([0.3, 0.8, 1.0]),
            "draft_tokens": st.integers(1, 5),
            "draft_branches": st.integers(1, 3),
            "block_size": st.integers(1, 4),
            "num_blocks": st.integers(12, 40),
            "chunk_size": st.none() | st.integers(1, 24),
            "kv_admission": st.sampled_from(["paged", "paged", "reserve"]),
            "prefix_caching": st.booleans(),
            "prefill_first": st.booleans(),
            "windows": st.sampled_from([(None,), (None,), (4,), (None, 3)]),
        }
    ),
    wanted=st.lists(REQUEST, min_size=1, max_size=6),
    abort_at=st.integers(0, 30),
)
def test_draft_tokens_change_no_token_and_leak_no_block(options, wanted, abort_at):
    engine = speculating(**options)
    scheduler = engine.scheduler
    requests = [submit(engine, *each) for each in wanted]
    for turn in range(1000):
        if turn == abort_at:
            scheduler.abort(requests[0])
        if turn == 5:  # it shares a prefix with text that drafts have been through
            requests.append(submit(engine, [*requests[-1].prompt, *requests[-1].output], 5))
        if not (step := engine.step()):
            break
        assert sum(len(span.tokens) for span in step.plan.spans) <= (options["chunk_size"] or 999)
        held = [
            block for request in scheduler.running for block in scheduler.kv_cache.held(request)
        ]
        assert len(set(held)) == scheduler.pool.num_in_use
        for request in scheduler.running if options["kv_admission"] == "paged" else ():
            assert request.num_slots < request.num_tokens + options["block_size"]
    assert not engine.has_work()
    assert scheduler.pool.num_in_use == 0
    for request, (prompt, max_tokens, stop) in zip(requests, wanted, strict=False):
        expected = expected_output(prompt, request.max_length - len(prompt))
        if stop in expected:
            expected = expected[: expected.index(stop) + 1]
        assert len(expected) <= max_tokens
        if request.finish_reason == "aborted":
            expected = expected[: len(request.output)]
        assert request.output == expected
    assert requests[-1].output == expected_output(requests[-1].prompt, len(requests[-1].output))


def test_a_draft_that_is_always_right_gives_a_step_all_its_tokens():
    engine = speculating("draft", draft_tokens=3)
    request = submit(engine, [1, 2], 11)
    steps = drain(engine)
    assert list(request.token_times) == [1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4]
    assert [step.drafts.drafted for step in steps] == [0, 3, 3, 1]  # none past max_tokens


def test_a_second_branch_catches_what_the_first_misses():
    def accepted(branches):
        engine = speculating("draft", right=0.0, draft_tokens=2, draft_branches=branches)
        submit(engine, [1, 2], 21)
        return sum(step.drafts.accepted for step in drain(engine))

    assert (accepted(1), accepted(3)) == (0, 10)


def test_draft_tokens_share_evenly_what_prompts_leave_of_the_budget():
    engine = speculating("draft", chunk_size=8)
    for _ in range(3):
        submit(engine, [1, 2], 30)
    engine.step()
    assert [len(span.tokens) for span in engine.step().plan.spans] == [3, 3, 2]
    submit(engine, 20, 1)
    assert engine.step().drafts.drafted == 0


def test_a_tree_shares_beginnings_and_the_right_path_is_followed():
    span = with_draft_tokens(
        synthetic_span(10, 1), [(5, 6, 7), (5, 8, 9), (1, 2, 3)], Lookahead(6, 3)
    )
    assert span.tokens == (0, 5, 6, 7, 8, 9, 1)
    assert span.positions == [10, 11, 12, 13, 12, 13, 11]
    assert span.drafts.parents == (0, 1, 2, 1, 4, 0)
    samples = SpanResult([5, 8, 7, 0, 4, 0, 2], [{row: 0.0} for row in range(7)])
    (verified,), stats = verify(Plan((span,)), [samples])
    assert verified == SpanResult([5, 8, 4], [{0: 0.0}, {1: 0.0}, {4: 0.0}], misplaced=1)
    assert stats == DraftStats(drafted=6, accepted=2, rejections=1, misplaced=1)


@pytest.mark.parametrize(
    ("text", "branches", "drafted"),
    [
        ([1, 2, 3, 4, 5, 1, 2], 1, (3, 4, 5)),
        ([1, 2, 3, 4, 5, 2], 1, ()),
        ([7, 8, 7, 8], 1, (7, 8, 7)),  # a loop shorter than the draft
        ([0, 1, 2, 3, 3, 3, 1, 2, 4, 4, 4, 0, 1, 2], 1, (3, 3, 3)),  # longer beats later
        ([1, 2, 3, 3, 3, 1, 2, 3, 4, 4, 1, 2], 2, (3, 4, 4, 3, 3)),
        ([0xD800, 2_000_000, 5, 0xD800, 2_000_000], 1, (5, 0xD800, 2_000_000)),
    ],
)
def test_ngram_drafts(text, branches, drafted):
    span = synthetic_span(len(text) - 1, 1)
    request = Request(span.request_id, text, SamplingParams())
    plan = Plan((span,), lookahead={span.request_id: Lookahead(3 * branches, 3)})
    (extended,) = NgramDrafter(branches).extend(plan, {request.id: request}).spans
    assert extended.tokens[1:] == drafted
