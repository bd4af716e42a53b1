import math
import random

import pytest

from batchline import Policy, check_policy
from batchline.checks import SettingError
from batchline.verification.policy_check import check_variants


class Erratic(Policy):
    """Every hook answers at random."""

    def __init__(self, config):
        super().__init__(config)
        self.draw = random.Random(0)

    def token_budget(self, state):
        assert len(list(state.waiting)) == len(state.waiting)
        return self.draw.randint(1, 12)

    def victim(self, running):
        return self.draw.choice(running)

    def current_priority(self, request, state):
        return self.draw.random()


class ErraticBatches(Erratic):
    whole_batches = True


def test_the_built_in_policies_and_any_answer_of_a_hook():
    variants = (
        {"policy": "continuous"},
        {"policy": "continuous", "prefill_first": True},
        {"policy": "docs/examples/shortest_prompt_first.py:ShortestPromptFirst"},
        {"policy": "static"},
        {"policy": "static", "pad_batches": False},
        {"policy": "dynamic"},
        {"policy": "dynamic", "stream_early": True},
        {"policy": "adaptive", "policy_args": {"step_ms": 500}},
        {"policy": Erratic},
        {"policy": Erratic, "prefill_first": True},
        {"policy": ErraticBatches},
    )
    check_variants(variants, examples=100)


def test_the_manuals_example():
    check_policy("docs/examples/deadlines.py:Deadlines", {"tokens": 4}, examples=20)


class NeverAlone(Policy):
    def admission_time(self, queue):
        return -math.inf if queue.waiting > 1 else math.inf


class Truncating(Policy):
    def priority(self, request):
        request.num_tokens = 1
        return 0


def test_a_policy_that_stalls_fails_with_the_shortest_run():
    with pytest.raises(SettingError, match="will never admit") as failure:
        check_policy(NeverAlone, examples=20)
    assert "".join(failure.value.__notes__).count("Arrival(") == 1


def test_a_policy_that_changes_a_request_fails():
    with pytest.raises(AssertionError):
        check_variants(
            [{"policy": "continuous"}, {"policy": Truncating}], examples=20, shrink=False
        )
