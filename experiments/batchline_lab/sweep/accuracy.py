"""What a simulated point says of its own accuracy, in its facts and in its notes."""

import hashlib
from typing import NamedTuple

from batchline_lab.measure.replay import Run
from batchline_lab.results.record import Facts
from batchline_lab.simulation.cost_model import COST_MODEL_VERSION, CostModel
from batchline_lab.simulation.expected_error import (
    Errors,
    Expectation,
    RunSize,
    expect,
    on_block_size,
)
from batchline_lab.simulation.weights import on_quantised_checkpoint
from batchline_lab.sweep.settings import Settings


class Accuracy(NamedTuple):
    facts: Facts
    notes: list[str]


def state_accuracy(settings: Settings, costs: CostModel, run: Run) -> Accuracy:
    lengths = run.requests["input_tokens"] + run.requests["output_tokens"]
    size = RunSize(
        most_running=int(run.steps["running"].max()),
        longest_request=int(lengths[run.requests["output_tokens"] > 0].max()),
    )
    expected = expect(costs, settings.engine, settings.engine_profile, size)
    tpot = expected.tpot
    ttft = expected.ttft
    facts = Facts(
        cost_model=_cost_model_id(costs),
        expected_tpot_error=tpot.median if tpot else None,
        expected_tpot_error_p90=tpot.p90 if tpot else None,
        expected_ttft_error=ttft.median if ttft else None,
        expected_ttft_error_p90=ttft.p90 if ttft else None,
        outside_validation="; ".join(expected.outside),
    )
    notes = [
        _on_errors(expected),
        _on_outside(expected),
        on_block_size(costs),
        on_quantised_checkpoint(costs.spec, costs.weights),
    ]
    return Accuracy(facts, [note for note in notes if note])


def _cost_model_id(costs: CostModel) -> str:
    """Return a digest of the profile, the engine's overheads and the cost model's version."""
    priced_by = (COST_MODEL_VERSION, costs.hardware, costs.overhead)
    return hashlib.sha256(repr(priced_by).encode()).hexdigest()[:12]


def _on_errors(expected: Expectation) -> str | None:
    if expected.tpot is None:
        return None
    ttft = f" and {_percent(expected.ttft)} in TTFT" if expected.ttft else ""
    return (
        f"Error to expect, at the median: {_percent(expected.tpot)} in TPOT{ttft}, "
        "as on models and cards left out of the fit."
    )


def _on_outside(expected: Expectation) -> str | None:
    if not expected.outside:
        return None
    error = "unknown" if expected.tpot is None else "likely to be larger"
    return f"Outside what was validated, so the error is {error}: {'; '.join(expected.outside)}."


def _percent(errors: Errors) -> str:
    return f"{errors.median:.0%} (P90 {errors.p90:.0%})"
