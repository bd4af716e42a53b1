"""The answers of a sweep: the Pareto front and the best setting."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from batchline_lab.results.axes import group_of
from batchline_lab.results.point_result import PointResult

Costs = tuple[float, ...]

# These pose the question; the other settings answer it. Only answers to one question are compared.
CONDITIONS = (
    "executor",
    "model",
    "hardware",
    "tensor_parallel",
    "engine_profile",
    "workload",
    "seed",
    "slo",
    "capacity",
)
NEAR_TIE = 0.01


def mark_answers(results: Sequence[PointResult]) -> list[PointResult]:
    """The same results, with `pareto` and `best` set."""
    questions = defaultdict(list)
    for index, result in enumerate(results):
        if result.is_timed:
            questions[_question(result)].append(index)

    marked = list(results)
    for indices in questions.values():
        rivals = [results[index] for index in indices]
        gain = merit(rivals)
        front = pareto_front([_costs(rival, gain) for rival in rivals])
        winner = best_of(rivals)
        for index, rival, on_front in zip(indices, rivals, front, strict=True):
            marked[index] = replace(rival, pareto=on_front, best=rival is winner)
    return marked


def _question(result: PointResult) -> str:
    return repr([value for name, value in result.settings.items() if group_of(name) in CONDITIONS])


def _costs(result: PointResult, gain: str) -> Costs:
    return -result.figure(gain), result.figure("p99_ttft_ms"), result.figure("p99_itl_ms")


def merit(results: Sequence[PointResult]) -> str:
    """The metric that is traded against latency."""
    searched = all("capacity_rps" in result.metrics for result in results)
    return "capacity_rps" if searched else "output_throughput"


def pareto_front(costs: Sequence[Costs]) -> list[bool]:
    """Which points no other matches on every cost and beats on one."""
    return [not any(_dominates(other, own) for other in costs) for own in costs]


def _dominates(one: Costs, other: Costs) -> bool:
    return one != other and all(mine <= theirs for mine, theirs in zip(one, other, strict=True))


def best_of(rivals: Sequence[PointResult]) -> PointResult | None:
    """The highest capacity, or else goodput, within the limits.

    Below saturation every setting keeps up, so near ties go to the lowest mean latency.
    """
    eligible = [rival for rival in rivals if rival.meets_slo]
    if not eligible:
        return None
    score = "capacity_rps" if "capacity_rps" in rivals[0].metrics else "request_goodput"
    top = max(rival.figure(score) for rival in eligible)
    near_top = [rival for rival in eligible if rival.figure(score) >= (1 - NEAR_TIE) * top]
    return min(near_top, key=lambda rival: rival.figure("mean_e2el_ms"))
