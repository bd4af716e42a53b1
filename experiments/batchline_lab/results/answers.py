"""A sweep's answers: the Pareto front, the best setting, what decided, and by how much."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import le
from typing import NamedTuple

from batchline_lab.results.limits import missed_limits, misses_mark
from batchline_lab.results.point_result import PointResult, ratio_text, rounded, with_interval
from batchline_lab.results.ratios import NEAR_TIE, clearly_differs, ratio
from batchline_lab.results.record import capped, group_of, listed

Costs = tuple[float, ...]

# Points are comparable only if they agree on these conditions, where `tensor_parallel` stands for
# the number of GPUs. The other settings are the choices.
CONDITIONS = (
    "executor",
    "model",
    "hardware",
    "tensor_parallel",
    "gpu_price",
    "link",
    "engine_profile",
    "workload",
    "seed",
    "slo",
    "capacity",
    "quality",
)
MAX_LISTED = 8
NEAR_EXACT = 0.05  # of the perplexity
NOT_A_TIMING = "not a timing"
MAX_MISSES = 3
TIE_BREAKERS = ("mean_e2el_ms", "p99_ttft_ms", "p99_itl_ms")
# How the answer names a metric, and its unit.
PHRASES = {
    "capacity_rps": ("capacity", "req/s"),
    "capacity_rps_per_gpu": ("capacity per GPU", "req/s"),
    "request_goodput": ("goodput", "req/s"),
    "request_goodput_per_gpu": ("goodput per GPU", "req/s"),
    "output_throughput": ("output throughput", "tok/s"),
    "output_throughput_per_gpu": ("output throughput per GPU", "tok/s"),
    "mean_e2el_ms": ("mean end-to-end latency", "ms"),
    "p99_ttft_ms": ("P99 TTFT", "ms"),
    "p99_itl_ms": ("P99 ITL", "ms"),
}


class Decision(NamedTuple):
    ranked: list[PointResult]  # those still in the running at the end, the best first
    metric: str | None  # that set the first apart from the others; None if they all tie
    dropped: dict[str, int]  # how many fell out of the running on each earlier metric


def decide(contenders: Sequence[PointResult], metrics: Sequence[str]) -> Decision:
    """Rank by each metric in turn, among the points that no earlier one told from its leader."""
    dropped: dict[str, int] = {}
    for metric in metrics:
        leader, *others = sorted(contenders, key=partial(_loss, metric))
        level = [point for point in others if not clearly_differs(leader, point, metric)]
        if not level:
            return Decision([leader, *others], metric, dropped)
        dropped[metric] = len(others) - len(level)
        contenders = [leader, *level]
    # Of a tie, the first is the quickest of those that all but match the top score.
    near_top = (1 - NEAR_TIE) * max(point.figure(metrics[0]) for point in contenders)

    def place(point: PointResult) -> tuple[bool, float]:
        return point.figure(metrics[0]) < near_top, point.figure("mean_e2el_ms")

    return Decision(sorted(contenders, key=place), metric=None, dropped=dropped)


def _loss(metric: str, point: PointResult) -> float:
    return point.figure(metric) if metric.endswith("_ms") else -point.figure(metric)


def _score(comparable: Sequence[PointResult]) -> str:
    if "capacity_rps" in comparable[0].metrics:
        return "capacity_rps"
    return "request_goodput" if comparable[0].has_goodput else "output_throughput"


def _decide_within_limits(comparable: Sequence[PointResult]) -> Decision:
    """Below saturation every setting keeps up, so latency breaks ties, but not of capacities."""
    eligible = [point for point in comparable if point.meets_slo]
    if not eligible:
        return Decision(ranked=[], metric=None, dropped={})
    score = _score(comparable)
    return decide(eligible, [score] if score == "capacity_rps" else [score, *TIE_BREAKERS])


def mark_answers(results: Sequence[PointResult]) -> list[PointResult]:
    """Return the same results, with `pareto`, `best`, `tied` and `decided_by` set."""
    marked = list(results)
    for indices in _comparable_sets(results):
        comparable = [results[index] for index in indices]
        gain = merit(comparable)
        front = pareto_front([_costs(point, gain) for point in comparable])
        ranked, metric, _ = _decide_within_limits(comparable)
        tied = set() if metric else set(map(id, ranked))
        for index, point, on_front in zip(indices, comparable, front, strict=True):
            is_best = bool(ranked) and point is ranked[0]
            marked[index] = replace(
                point,
                pareto=on_front,
                best=is_best,
                tied=id(point) in tied,
                decided_by=metric if is_best else None,
            )
    return marked


def _comparable_sets(results: Sequence[PointResult], any_size: bool = False) -> list[list[int]]:
    """Return the indices of each set of comparable points. `any_size` lets their GPUs differ."""
    sets = defaultdict(list)
    for index, result in enumerate(results):
        conditions = [
            value
            for name, value in result.settings.items()
            if group_of(name) in CONDITIONS and name != "tensor_parallel"
        ]
        conditions.append(None if any_size else result.gpus)
        # A study of quality times one request, which is too little to rank.
        is_for_quality = result.has_quality and result.figure("completed") == 1
        if result.is_timed and not is_for_quality:
            sets[repr(conditions)].append(index)
    return list(sets.values())


def _costs(result: PointResult, gain: str) -> Costs:
    return -result.figure(gain), result.figure("p99_ttft_ms"), result.figure("p99_itl_ms")


def merit(results: Sequence[PointResult]) -> str:
    """Return the metric that is traded against latency."""
    searched = all("capacity_rps" in result.metrics for result in results)
    return "capacity_rps" if searched else "output_throughput"


def pareto_front(costs: Sequence[Costs]) -> list[bool]:
    """Mark the points that no other matches on every cost and beats on one."""
    front: set[Costs] = set()
    for own in sorted(set(costs)):  # whatever beats a point comes before it
        if not any(all(map(le, other, own)) for other in front):
            front.add(own)
    return [own in front for own in costs]


def answer_lines(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """Return the answer in plain text, for results that `mark_answers` has marked."""
    lines = []
    for indices in _comparable_sets(results):
        lines += _on_the_best([results[index] for index in indices], axes)
    for indices in _comparable_sets(results, any_size=True):
        lines += _on_the_most_per_gpu([results[index] for index in indices], axes)
    measured = defaultdict(list)
    conditions = [axis for axis in axes if group_of(axis) in CONDITIONS]
    for result in results:
        if result.has_quality:
            measured[result.describe(conditions)].append(result)
    for comparable in measured.values():
        lines += _on_quality(comparable, axes)
    return lines


def _on_quality(comparable: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """Name the point that reads the least, of those that lose little."""

    def loses_little(point: PointResult) -> bool:
        most = (1 + NEAR_EXACT) * point.figure("exact_perplexity")
        retrieves = point.figure("retrieval_accuracy") >= point.figure("exact_retrieval_accuracy")
        return retrieves and 0 < point.figure("perplexity") <= most

    def stated(point: PointResult, prefix: str = "") -> str:
        return (
            f"{rounded(point.figure(f'{prefix}kv_bytes_per_token') / 1e6)} MB a token, "
            f"perplexity {rounded(point.figure(f'{prefix}perplexity'))}, "
            f"{point.figure(f'{prefix}retrieval_accuracy'):.0%} of codes retrieved"
        )

    rule = f"within {NEAR_EXACT:.0%} of the exact perplexity, with as many codes retrieved"
    kept = list(filter(loses_little, comparable))
    if not kept:
        return [f"No setting is {rule}.", f"  Exact: {stated(comparable[0], 'exact_')}"]
    least = min(kept, key=lambda point: point.figure("kv_bytes_per_token"))
    return [
        f"Fewest KV bytes {rule}: {least.describe(axes) or 'the only point'}",
        f"  {stated(least)}",
        f"  Exact: {stated(least, 'exact_')}",
    ]


def _on_the_best(comparable: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    decision = _decide_within_limits(comparable)
    if not decision.ranked:
        return _on_misses(comparable, axes)
    winner = decision.ranked[0]
    score = _score(comparable)
    scope = " within the limits" if winner.has_limits else ""
    if decision.metric is None:
        heading = f"A tie{scope}: these {len(decision.ranked)} settings cannot be told apart."
        tied = _listed(decision.ranked, axes, score)
        return [heading, *tied, *_on_the_dropped(decision, score), *_on_the_cost(winner)]
    lines = [f"Best{scope}: {winner.describe(axes) or 'the only point'}"]
    if len(decision.ranked) == 1:
        lines.append(f"  Its {_stated(winner, score)}.")
        lines += ["  It is the only setting that meets the limits."] * (len(comparable) > 1)
    else:
        lines += _on_the_lead(decision, axes, score)
    if winner.ratios and not winner.is_baseline and (gain := winner.ratios.get(decision.metric)):
        lines.append(f"  It is {ratio_text(gain)} that of the baseline.")
    return lines + _on_the_cost(winner)


def _on_the_dropped(decision: Decision, score: str) -> list[str]:
    """Say why a tie leaves out settings whose score looks as good, or better."""
    return [
        f"  {count} more tied on {PHRASES[score][0]}, but lost on {PHRASES[metric][0]}."
        for metric, count in decision.dropped.items()
        if count and metric != score
    ]


def _on_the_cost(winner: PointResult) -> list[str]:
    cost = winner.metrics.get("cost_per_million_tokens")
    return [f"  A million output tokens cost ${rounded(cost)}."] if cost else []


def _on_the_lead(decision: Decision, axes: Sequence[str], score: str) -> list[str]:
    assert decision.metric
    winner, runner_up, *_ = decision.ranked
    lines = []
    if decision.metric != score:
        level = [score, *TIE_BREAKERS[: TIE_BREAKERS.index(decision.metric)]]
        names = listed([PHRASES[metric][0] for metric in level])
        lines.append(f"  {len(decision.ranked)} settings tie on {names}.")
    lines.append(f"  What decided: its {_stated(winner, decision.metric)}.")
    differing = [axis for axis in axes if winner.describe([axis]) != runner_up.describe([axis])]
    if lead := ratio(winner, runner_up, decision.metric):
        lines.append(
            f"  That is {ratio_text(lead)} that of the next, {runner_up.describe(differing)}."
        )
    else:
        lines.append(f"  That of the next, {runner_up.describe(differing)}, is 0.")
    return lines


def _on_misses(comparable: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """Say that no setting serves this load, and what the nearest ones miss."""
    shared = [axis for axis in axes if len({each.describe([axis]) for each in comparable}) == 1]
    choices = [axis for axis in axes if axis not in shared]
    load = f" at {comparable[0].describe(shared)}" if shared else ""
    aim = "meets the limits" if comparable[0].has_limits else "completes every request"
    lines = []
    for point in sorted(comparable, key=partial(_loss, "request_goodput")):
        missed = " and ".join(missed_limits(point).values()) or "a limit"
        where = ", even at the lowest rate tried" if "capacity_rps" in point.metrics else ""
        lines.append(f"  {point.describe(choices) or 'It'} misses {missed}{where}.")
    rest = "  The table has {} more."
    return [f"No setting {aim}{load}.", *capped(lines, MAX_MISSES, rest)]


def _on_the_most_per_gpu(results: Sequence[PointResult], axes: Sequence[str]) -> list[str]:
    """Compare the best of each number of GPUs. Ranks on a CPU have no figures per GPU."""
    score = f"{_score(results)}_per_gpu"
    winners = [result for result in results if result.best and score in result.metrics]
    if not winners or len({result.gpus for result in results}) < 2:
        return []
    decision = decide(winners, [score])
    leader = decision.ranked[0]
    title = "Most per GPU within the limits" if leader.has_limits else "Most per GPU"
    if decision.metric is None:
        lines = [f"{title}: a tie of {len(decision.ranked)} settings."]
        lines += _listed(decision.ranked, axes, score)
    else:
        lines = [f"{title}: {leader.describe(axes)}"]
        if len(winners) > 1:
            lines += _on_the_lead(decision, axes, score)
        else:
            lines.append("  No other number of GPUs meets the limits.")
    if leader.capacity_is_upper_bound:
        lines.append("  That capacity is an upper bound, so the order is not settled.")
    if "capacity_rps" not in leader.metrics:
        lines.append("  This is at the load given. capacity.search=true finds what each can hold.")
    return lines


def _listed(tied: Sequence[PointResult], axes: Sequence[str], score: str) -> list[str]:
    lines = [f"  {point.describe(axes)}: {_stated(point, score)}" for point in tied]
    return capped(lines, MAX_LISTED, rest="  and {} more")


def _stated(result: PointResult, metric: str) -> str:
    name, unit = PHRASES[metric]
    return f"{name} is {with_interval(result, metric, unit)}"


def verdicts(result: PointResult) -> list[str]:
    """Return the marks that a table shows beside the point."""
    if not result.ran:
        return ["failed"]
    if not result.is_timed:
        return [NOT_A_TIMING]
    standing = "tied" if result.tied else "best" if result.best else "Pareto" * result.pareto
    return list(filter(None, [standing, misses_mark(result), "baseline" * result.is_baseline]))


def misses_key(results: Sequence[PointResult]) -> str:
    """Return what a plot's mark for a miss stands for, such as "misses TTFT or ITL"."""
    names = dict.fromkeys(name for result in results for name in missed_limits(result))
    return f"misses {' or '.join(names) or 'a limit'}"
