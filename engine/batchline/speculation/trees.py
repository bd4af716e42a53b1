"""Lays draft tokens out as a tree in a span, and verifies them against the target's samples.

Each position is sampled from the target with its own random numbers, whatever was drafted. A draft
token is accepted if it is that sample, so drafts change how many tokens a step gives, never which.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from batchline.scheduling.plan import DraftTokens, Lookahead, Plan, Span, SpanResult
from batchline.scheduling.request import Request

Branch = Sequence[int]


class Drafter(Protocol):
    def extend(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        """Fill lookahead slots with draft tokens. It sees every plan, and changes no request."""


class DraftStats(NamedTuple):
    """The counts of a step's draft tokens."""

    drafted: int = 0
    accepted: int = 0
    rejections: int = 0  # runs that ended at a wrong draft token, and not for want of another
    misplaced: int = 0  # accepted off the first branch, so their keys are computed again


def with_draft_tokens(span: Span, branches: Sequence[Branch], lookahead: Lookahead) -> Span:
    """Append the branches to the span as a tree, in which they share their common beginnings."""
    root = len(span.tokens) - 1
    tokens = list(span.tokens)
    positions = list(span.positions)
    parents: list[int] = []
    child_of: dict[tuple[int, int], int] = {}  # by parent and token
    for branch in branches:
        node = root
        for token in branch[: lookahead.depth]:
            if (node, token) not in child_of:
                if len(parents) == lookahead.tokens:
                    break
                child_of[node, token] = len(tokens)
                tokens.append(token)
                positions.append(positions[node] + 1)
                parents.append(node)
            node = child_of[node, token]
    if not parents:
        return span
    drafts = DraftTokens(
        tuple(parents), in_place=min(len(branches[0]), lookahead.depth, lookahead.tokens)
    )
    return span._replace(tokens=tuple(tokens), positions=positions, drafts=drafts)


def verify(plan: Plan, results: Sequence[SpanResult]) -> tuple[list[SpanResult], DraftStats]:
    """Return an executor's results, cut down to the samples along the accepted draft tokens."""
    verified = list(results)
    all_stats = [DraftStats()]
    for index, span in enumerate(plan.spans):
        if span.drafts:
            verified[index], stats = _accept_longest_path(span, span.drafts, results[index])
            all_stats.append(stats)
    return verified, DraftStats(*map(sum, zip(*all_stats, strict=True)))


def _accept_longest_path(
    span: Span, drafts: DraftTokens, result: SpanResult
) -> tuple[SpanResult, DraftStats]:
    root = span.sampled.start
    child_of = {
        (parent, span.tokens[child]): child
        for child, parent in enumerate(drafts.parents, start=root + 1)
    }
    path = [root]
    while child := child_of.get((path[-1], result.tokens[path[-1] - root])):
        path.append(child)
    rows = [node - root for node in path]
    misplaced = sum(row > drafts.in_place for row in rows)
    verified = result._replace(
        tokens=[result.tokens[row] for row in rows],
        logprobs=[result.logprobs[row] for row in rows] if result.logprobs else (),
        misplaced=misplaced,
    )
    stats = DraftStats(
        drafted=len(drafts.parents),
        accepted=len(path) - 1,
        rejections=int(path[-1] in drafts.parents),
        misplaced=misplaced,
    )
    return verified, stats
