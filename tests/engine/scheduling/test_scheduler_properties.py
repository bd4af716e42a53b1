"""Drives the same arrivals and aborts through every policy at once, with tiny pools."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.fake_executor import drain, expected_output, fake_engine, submit

CONTEXT = 24
VARIANTS = (
    {"policy": "continuous"},
    {"policy": "continuous", "prefill_first": True},
    {"policy": "docs/examples/shortest_prompt_first.py:ShortestPromptFirst"},
    {"policy": "static"},
    {"policy": "static", "pad_batches": False},
    {"policy": "dynamic"},
    {"policy": "dynamic", "stream_early": True},
)


class EveryPolicy(RuleBasedStateMachine):
    engines = ()

    @initialize(
        block_size=st.integers(1, 4),
        num_blocks=st.integers(2, 12),
        chunk_size=st.none() | st.integers(1, 9),
        max_num_seqs=st.integers(1, 5),
        kv_admission=st.sampled_from(["paged", "paged", "reserve", "reserve_max"]),
        prefix_caching=st.booleans(),
    )
    def start(self, **settings):
        if settings["kv_admission"] == "reserve_max":
            settings["num_blocks"] += CONTEXT // settings["block_size"]
        self.engines = [
            fake_engine(max_model_len=CONTEXT, **settings, **variant) for variant in VARIANTS
        ]
        self.requests, self.times, self.endings = [], {}, Counter()

    @rule(
        arrivals=st.lists(
            st.tuples(st.lists(st.integers(0, 1), max_size=10), st.integers(1, 16)),
            min_size=1,
            max_size=4,
        )
    )
    def arrive(self, arrivals):
        for prompt, max_tokens in arrivals:
            self.requests.append([submit(engine, prompt, max_tokens) for engine in self.engines])

    @rule(count=st.integers(1, 5), more_arrivals=st.booleans())
    def step(self, count, more_arrivals):
        for engine in self.engines:
            for _ in range(count):
                if step := engine.step(more_arrivals):
                    self.check_step(engine, step)
                    self.endings.update(
                        request for request in step.updated if request.finish_reason
                    )
                else:
                    assert not engine.scheduler.running
                    engine.clock.wait_until(engine.clock.now() + 0.03)

    @precondition(lambda self: self.requests)
    @rule(choice=st.integers(0, 100))
    def abort(self, choice):
        for engine, request in zip(
            self.engines, self.requests[choice % len(self.requests)], strict=True
        ):
            if not request.finish_reason:
                engine.scheduler.abort(request)
                self.endings.update(engine.scheduler.collect(engine.clock.now()))

    def check_step(self, engine, step):
        config, plan = engine.scheduler.config, step.plan
        assert sum(span.length for span in plan.spans) <= (config.chunk_size or 10**6)
        assert plan.running <= config.max_num_seqs
        assert 0 < plan.live_tokens <= plan.blocks_in_use * config.block_size

    @invariant()
    def blocks_are_conserved(self):
        for engine in self.engines:
            held = [block for request in engine.scheduler.running for block in request.blocks]
            assert (
                len(set(held)) + engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks
            )
            assert engine.scheduler.config.prefix_caching or len(set(held)) == len(held)

    @invariant()
    def no_timestamp_is_lost(self):
        for request in (request for twins in self.requests for request in twins):
            earlier, self.times[request] = self.times.get(request, []), list(request.token_times)
            assert self.times[request][: len(earlier)] == earlier

    def teardown(self):
        for engine in self.engines:
            steps = drain(engine)
            for step in steps:
                self.check_step(engine, step)
            self.endings.update({request for step in steps for request in step.updated})
            assert not engine.scheduler.has_work()
        for twins in self.requests if self.engines else ():
            for request in twins:
                assert request.finish_reason and request.output == expected_output(
                    request.prompt, len(request.output)
                )
                if request.finish_reason not in ("aborted", "rejected"):
                    assert (
                        len(request.token_times) == len(request.output)
                        and self.endings[request] == 1
                    )
            assert (
                len(
                    {
                        (r.finish_reason, tuple(r.output))
                        for r in twins
                        if r.finish_reason != "aborted"
                    }
                )
                <= 1
            )


TestEveryPolicy = EveryPolicy.TestCase
TestEveryPolicy.settings = settings(max_examples=100, stateful_step_count=25)
