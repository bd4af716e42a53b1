"""How many of a layer's experts a step reaches. Their weights are most of what it reads."""

from math import exp, lgamma


def experts_reached(tokens: int, experts: int, active: int, spread: float) -> float:
    """The expected number that get at least one of the step's tokens.

    A token chooses an expert with a probability whose mean is `active / experts`. Over the experts
    that probability has a beta distribution, of shape 1 / spread**2. So `spread` is about the
    coefficient of variation of the experts' loads, and at 0 all are equally popular.
    """
    share = active / experts
    if spread == 0 or share == 1:
        return experts * (1 - (1 - share) ** tokens)
    chosen = 1 / spread**2
    passed = chosen * (1 - share) / share
    log_missed = _log_rising(passed, tokens) - _log_rising(chosen + passed, tokens)
    return experts * (1 - exp(log_missed))


def _log_rising(base: float, factors: int) -> float:
    """Of base * (base + 1) * ..."""
    return lgamma(base + factors) - lgamma(base)
