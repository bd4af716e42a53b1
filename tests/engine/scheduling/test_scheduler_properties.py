"""Drives the same arrivals and aborts through every policy at once, with tiny pools."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.fake_executor import drain, expected_output, fake_engine, lengths, submit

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
ARRIVAL = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), max_size=10),
        "max_tokens": st.integers(1, 16),
        "stop_token": st.none() | st.integers(0, 4),
    }
)


class EveryPolicy(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engines = []
        self.twins = []  # for each arrival, its request in each engine
        self.times = {}
        self.endings = Counter()

    @initialize(
        block_size=st.integers(1, 4),
        num_blocks=st.integers(2, 12),
        chunk_size=st.none() | st.integers(1, 9),
        max_num_seqs=st.integers(1, 5),
        kv_admission=st.sampled_from(["paged", "paged", "reserve", "reserve_max"]),
        prefix_caching=st.booleans(),
    )
    def start(self, **shared):
        if shared["kv_admission"] == "reserve_max":
            shared["num_blocks"] += CONTEXT // shared["block_size"]
        self.engines = [fake_engine(max_model_len=CONTEXT, **shared, **own) for own in VARIANTS]

    @rule(arrivals=st.lists(ARRIVAL, min_size=1, max_size=4))
    def arrive(self, arrivals):
        for arrival in arrivals:
            self.twins.append([submit(engine, **arrival) for engine in self.engines])

    @rule(count=st.integers(1, 5), more_arrivals=st.booleans())
    def step(self, count, more_arrivals):
        for engine in self.engines:
            for _ in range(count):
                if step := engine.step(more_arrivals):
                    self.check_step(engine, step)
                    self.endings.update(each for each in step.updated if each.finish_reason)
                else:
                    assert engine.seconds_until_work(more_arrivals) > 0
                    engine.clock.wait_until(engine.clock.now() + 0.03)

    @precondition(lambda self: self.twins)
    @rule(choice=st.integers(0, 100))
    def abort(self, choice):
        twins = self.twins[choice % len(self.twins)]
        for engine, request in zip(self.engines, twins, strict=True):
            if not request.finish_reason:
                engine.scheduler.abort(request)
                self.endings.update(engine.scheduler.collect(engine.clock.now()))

    def check_step(self, engine, step):
        config = engine.scheduler.config
        load = step.plan.load
        assert config.chunk_size is None or sum(lengths(step)) <= config.chunk_size
        assert load.running <= config.max_num_seqs
        assert 0 < load.live_tokens <= load.blocks_in_use * config.block_size

    @invariant()
    def blocks_are_conserved(self):
        for engine in self.engines:
            scheduler = engine.scheduler
            held = [block for request in scheduler.running for block in request.blocks]
            assert len(set(held)) == scheduler.pool.num_in_use
            assert scheduler.config.prefix_caching or len(set(held)) == len(held)

    @invariant()
    def no_timestamp_is_lost(self):
        for twins in self.twins:
            for request in twins:
                earlier = self.times.get(request, [])
                self.times[request] = list(request.token_times)
                assert self.times[request][: len(earlier)] == earlier

    def teardown(self):
        for engine in self.engines:
            steps = drain(engine)
            for step in steps:
                self.check_step(engine, step)
            self.endings.update({request for step in steps for request in step.updated})
        for twins in self.twins:
            for request in twins:
                self.check_ending(request)
            completed = [request for request in twins if request.finish_reason != "aborted"]
            assert len({(each.finish_reason, tuple(each.output)) for each in completed}) <= 1

    def check_ending(self, request):
        assert request.finish_reason
        assert request.output == expected_output(request.prompt, len(request.output))
        if request.finish_reason not in ("aborted", "rejected"):
            assert len(request.token_times) == len(request.output)
            assert self.endings[request] == 1


TestEveryPolicy = EveryPolicy.TestCase
TestEveryPolicy.settings = settings(max_examples=100, stateful_step_count=25)
