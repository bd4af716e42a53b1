"""The answers of a sweep: the Pareto front, the best setting, and how sure that is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from batchline_lab.results.axes import group_of
from batchline_lab.results.cautions import cautions, missed_limits
from batchline_lab.results.differences import NEAR_TIE, clearly_differs, difference
from batchline_lab.results.numbers import with_interval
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
MOST_LISTED = 8
SCORE_NAMES = {"capacity_rps": "capacity", "request_goodput": "goodput"}


def mark_answers(results: Sequence[PointResult]) -> list[PointResult]:
    """The same results, with `pareto`, `best` and `tied` set."""
    marked = list(results)
    for indices in _questions(results):
        rivals = [results[index] for index in indices]
        gain = merit(rivals)
        front = pareto_front([_costs(rival, gain) for rival in rivals])
        winner = best_of(rivals)
        tied = [winner is not None and _ties(winner, rival, _score(rivals)) for rival in rivals]
        for index, rival, on_front, ties in zip(indices, rivals, front, tied, strict=True):
            marked[index] = replace(
                rival, pareto=on_front, best=rival is winner, tied=ties and sum(tied) > 1
            )
    return marked


def _questions(results: Sequence[PointResult], across: str | None = None) -> list[list[int]]:
    """The indices of each set of rivals. `across` names a condition that they need not share."""
    questions = defaultdict(list)
    for index, result in enumerate(results):
        conditions = [
            value
            for name, value in result.settings.items()
            if group_of(name) in CONDITIONS and name != across
        ]
        if result.is_timed:
            questions[repr(conditions)].append(index)
    return list(questions.values())


def _costs(result: PointResult, gain: str) -> Costs:
    return -result.figure(gain), result.figure("p99_ttft_ms"), result.figure("p99_itl_ms")


def merit(results: Sequence[PointResult]) -> str:
    """The metric that is traded against latency."""
    searched = all("capacity_rps" in result.metrics for result in results)
    return "capacity_rps" if searched else "output_throughput"


def pareto_front(costs: Sequence[Costs]) -> list[bool]:
    """Which points no other matches on every cost and beats on one."""
    front: set[Costs] = set()
    for own in sorted(set(costs)):  # whatever beats a point comes before it
        if not any(_dominates(other, own) for other in front):
            front.add(own)
    return [own in front for own in costs]


def _dominates(one: Costs, other: Costs) -> bool:
    return one != other and all(mine <= theirs for mine, theirs in zip(one, other, strict=True))


def best_of(rivals: Sequence[PointResult]) -> PointResult | None:
    """The highest capacity, or else goodput, within the limits.

    Below saturation every setting keeps up, so near ties go to the lowest mean latency.
    """
    eligible = [rival for rival in rivals if rival.meets_slo]
    if not eligible:
        return None
    score = _score(rivals)
    top = max(rival.figure(score) for rival in eligible)
    near_top = [rival for rival in eligible if rival.figure(score) >= (1 - NEAR_TIE) * top]
    return min(near_top, key=lambda rival: rival.figure("mean_e2el_ms"))


def _score(rivals: Sequence[PointResult]) -> str:
    return "capacity_rps" if "capacity_rps" in rivals[0].metrics else "request_goodput"


def _ties(winner: PointResult, rival: PointResult, score: str) -> bool:
    """Whether the rival might as well have won."""
    if not rival.meets_slo or clearly_differs(winner, rival, score):
        return False
    if score != "request_goodput":  # latencies at two capacities are of different loads
        return True
    is_slower = rival.figure("mean_e2el_ms") > winner.figure("mean_e2el_ms")
    return not (is_slower and clearly_differs(winner, rival, "mean_e2el_ms"))


def answer_lines(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """The answer in plain text, for results that `mark_answers` has marked."""
    lines = cautions(results)
    has_winner = any(result.best for result in results)
    if not has_winner and any(result.has_limits and result.is_timed for result in results):
        lines.append("No setting meets the limits.")
    lines += _on_misses(results, axes)
    for indices in _questions(results):
        lines += _on_the_best([results[index] for index in indices], axes)
    for indices in _questions(results, across="tensor_parallel"):
        lines += _on_the_most_per_gpu([results[index] for index in indices], axes)
    return lines


def _on_misses(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    lines = []
    for result in results:
        if result.is_timed and (missed := missed_limits(result)):
            name = result.describe(axes) or "The only point"
            where = ", even at the lowest rate tried" if "capacity_rps" in result.metrics else ""
            lines.append(f"{name} misses {' and '.join(missed.values())}{where}.")
    if len(lines) > MOST_LISTED:
        lines[MOST_LISTED:] = [f"{len(lines) - MOST_LISTED} more miss a limit: see the table."]
    return lines


def _on_the_best(rivals: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    winner = next((rival for rival in rivals if rival.best), None)
    if winner is None:
        return []
    score = _score(rivals)
    scope = " within the limits" if winner.has_limits else ""
    if winner.tied:
        tied = [winner, *(rival for rival in rivals if rival.tied and not rival.best)]
        heading = f"A tie{scope}: these {len(tied)} settings cannot be told apart."
        return [heading, *_listed(tied, axes, score)]
    return [
        f"Best{scope}: {winner.describe(axes) or 'the only point'}",
        f"  {_stated(winner, score)}",
    ]


def _on_the_most_per_gpu(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    score = f"{_score(results)}_per_gpu"
    rivals = [result for result in results if score in result.metrics]  # ranks on a CPU have none
    sizes = {_size(rival) for rival in rivals}
    winners = [rival for rival in rivals if rival.best]
    if len(sizes) < 2 or not winners:
        return []
    leader = max(winners, key=lambda winner: winner.figure(score))
    others = [rival for rival in rivals if rival.meets_slo and rival is not leader]
    others.sort(key=lambda rival: -rival.figure(score))
    # Among those of the leader's own size, the ties are already known.
    tied = [
        rival
        for rival in others
        if (rival.tied if _size(rival) == _size(leader) else _ties(leader, rival, score))
    ]

    title = "Most per GPU within the limits" if leader.has_limits else "Most per GPU"
    if tied:
        lines = [f"{title}: a tie of {len(tied) + 1} settings."]
        lines += _listed([leader, *tied], axes, score)
    else:
        lines = [f"{title}: {leader.describe(axes)}", f"  {_stated(leader, score)}"]
    lines.append(f"  {_against_other_sizes(leader, others, score)}")
    if leader.capacity_is_upper_bound:
        lines.append("  That capacity is an upper bound, so the order is not settled.")
    if "capacity_rps" not in leader.metrics:
        lines.append("  This is at the load given. capacity.search=true finds what each can hold.")
    return lines


def _size(result: PointResult) -> str:
    return result.describe(["tensor_parallel"])


def _against_other_sizes(leader: PointResult, others: Sequence[PointResult], score: str) -> str:
    """`others` are in falling order of `score`."""
    own = _size(leader)
    runner_up = next((rival for rival in others if _size(rival) != own), None)
    if runner_up is None:
        return f"Only {own} meets the limits."
    other = _size(runner_up)
    base = runner_up.figure(score)
    if base == 0:
        return f"{other} serves nothing within the limits."
    lead = difference(runner_up, leader, score)
    text = f"{own} against {other}: {lead.value / base:+.0%} per GPU"
    if math.isnan(lead.low):
        return f"{text}, with no interval."
    verdict = "a clear lead" if clearly_differs(runner_up, leader, score) else "no clear lead"
    return f"{text} (95%: {lead.low / base:+.0%} to {lead.high / base:+.0%}), {verdict}."


def _listed(tied: Sequence[PointResult], axes: Sequence[str], score: str) -> list[str]:
    lines = []
    for result in tied[:MOST_LISTED]:
        lines.append(f"  {result.describe(axes)}: {with_interval(result, score, _unit(score))}")
    if len(tied) > MOST_LISTED:
        lines.append(f"  and {len(tied) - MOST_LISTED} more")
    return lines


def _unit(score: str) -> str:
    return "req/s/GPU" if score.endswith("_per_gpu") else "req/s"


def _stated(result: PointResult, score: str) -> str:
    name = SCORE_NAMES[score.removesuffix("_per_gpu")]
    return f"{name} {with_interval(result, score, _unit(score))}"
