"""The scheduler and an executor exchange these values. None of them holds a live request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchline.sampling_params import SamplingParams

# In a span's tokens: the token that the plan before this one samples for the same request.
UNKNOWN = -1


class DraftTokens(NamedTuple):
    """The draft tokens of a span follow `sample_at`, and form a tree whose root is that token."""

    parents: tuple[int, ...]  # of each draft token, as an index into the span's tokens
    # The first so many are a chain, so if they are accepted, their keys are where they belong.
    in_place: int


class Span(NamedTuple):
    """A span is one request's share of a step."""

    request_id: int
    tokens: tuple[int, ...]  # to compute
    positions: Sequence[int]  # of each token, for the rotary embedding
    start: int  # tokens already cached. Token i goes to slot start + i of `blocks`
    blocks: tuple[int, ...]
    sample_at: int | None  # the index of the token whose successor is wanted
    params: SamplingParams
    prompt_length: int
    # For the records. Tokens beyond these two counts are not the request's own.
    useful: int
    recomputed: int  # after a preemption
    targets: tuple[int, ...] = ()  # prompt tokens to score: target i follows token i
    drafts: DraftTokens | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sampled(self) -> range:
        """Return the indices of the tokens whose successors are wanted."""
        if self.sample_at is None:
            return range(0)
        return range(self.sample_at, len(self.tokens) if self.drafts else self.sample_at + 1)


class Load(NamedTuple):
    """A load records the scheduler's state during a step."""

    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0
    live_tokens: int = 0  # slots of those blocks that hold a request's token once the step has run
    preemptions: int = 0
    prefix_hit_tokens: int = 0
    finished_rows: int = 0  # those of `running` that have ended, and that the step still decodes


class Lookahead(NamedTuple):
    """Lookahead slots are set aside after a span, in the budget and its blocks, for drafts."""

    tokens: int
    depth: int  # a longer run of accepted drafts would pass the request's last token


class Plan(NamedTuple):
    spans: tuple[Span, ...]
    load: Load = Load()
    lookahead: Mapping[int, Lookahead] | None = None  # by request id


class SpanResult(NamedTuple):
    """A span's result holds the tokens that follow `sample_at`.

    An executor gives a successor for each token of `Span.sampled`. Verification keeps only those
    along the accepted draft tokens, so `commit` gets one more token for each that was accepted.
    """

    tokens: Sequence[int] = ()
    logprobs: Sequence[Mapping[int, float]] = ()  # for each token, if the request asked
    target_logprobs: Sequence[Mapping[int, float]] = ()  # for each of the span's targets
    misplaced: int = 0  # the last accepted draft tokens, whose keys must be computed again


def synthetic_span(start: int, length: int, blocks: tuple[int, ...] = (), number: int = 0) -> Span:
    """Return a span of no request, to warm up, time or price a step of a given shape.

    The spans of one plan need different numbers, if the plan is to run.
    """
    return Span(
        request_id=-1 - number,
        tokens=(0,) * length,
        positions=range(start, start + length),
        start=start,
        blocks=blocks,
        sample_at=length - 1,
        params=SamplingParams(temperature=0),
        prompt_length=start + length,
        useful=length,
        recomputed=0,
    )
