"""Speculation without a model. The target's every token is 0, so a guess is right if it is 0."""

import random
from typing import NamedTuple

from batchline.clock import VirtualClock
from batchline.config import EngineConfig
from batchline.engine import Executed
from batchline.scheduling.plan import Plan, Span, SpanResult
from batchline.speculation.draft_model import ModelDrafter
from batchline_lab.simulation.cost_model import CostModel

RIGHT = 0
WRONG = 1  # and upwards, for branches that must differ


class Speculation(NamedTuple):
    acceptance_rate: float
    draft_costs: CostModel | None  # None for n-grams, which take no time


class Guessed(NamedTuple):
    results: list[SpanResult]

    def result(self) -> Executed:
        return Executed(self.results)


class Guesser:
    """Stands for a draft model's executor."""

    def __init__(self, speculation: Speculation, clock: VirtualClock, seed: int) -> None:
        self._speculation = speculation
        self._clock = clock
        self._random = random.Random(seed)

    def submit(self, plan: Plan) -> Guessed:
        if costs := self._speculation.draft_costs:
            self._clock.wait_until(self._clock.now() + costs.step(plan.spans).seconds)
        return Guessed([self._sample(span) for span in plan.spans])

    def _sample(self, span: Span) -> SpanResult:
        tokens = [self._draw(WRONG) for _ in span.sampled]
        if not (tokens and span.params.logprobs):
            return SpanResult(tokens)
        choices = list(tokens)
        for wrong in range(WRONG + 1, WRONG + span.params.logprobs):
            choices.append(wrong if RIGHT in choices else self._draw(wrong))
        return SpanResult(tokens, logprobs=[dict.fromkeys(choices, 0.0)])

    def _draw(self, wrong: int) -> int:
        return RIGHT if self._random.random() < self._speculation.acceptance_rate else wrong


def simulated_drafter(
    config: EngineConfig, speculation: Speculation, clock: VirtualClock
) -> ModelDrafter:
    return ModelDrafter(
        executor=Guesser(speculation, clock, config.seed),
        branches=config.draft_branches,
        has_cache=speculation.draft_costs is not None,
    )
