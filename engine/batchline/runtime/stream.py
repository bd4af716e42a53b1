"""A plan's spans as one stream of tokens, sorted by the kernel that each span goes to."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, count, groupby, islice, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from batchline.runtime.block_tables import Blocks, Integers, integers
from batchline.scheduling.plan import Span

KINDS = ("decodes", "prompts", "chunks")
FIRST_PIECE_ID = -(2**32)  # and downwards: no request or synthetic span has these


class Routing(NamedTuple):
    """A backend's exceptions to the rule that each kind of span has its own kernel."""

    prompts_read_cache: bool = False  # a quantised one, so that chunking changes no result
    prompts_join_chunks: bool = False  # if the step has both, which saves a launch a layer
    one_launch: bool = False  # if the step has decodes and anything else
    # A generated token is a decode and a prompt's token is not, however the scheduler cut them. So
    # when decodes are approximate, neither chunking nor preemption changes a result.
    only_outputs_decode: bool = False
    # For latent attention, whose `prompts` are the spans that expand their keys: any span of this
    # many tokens, whatever it has cached, and a shorter whole prompt in a step with no chunks.
    min_expanding_tokens: int | None = None


class Stream(NamedTuple):
    groups: Mapping[str, slice]  # of spans, by the name of their field in a `Batch`
    sample_rows: Integers  # in the plan's order; then the rows that have a target, likewise
    # For each span.
    request_ids: Sequence[int]
    blocks: Sequence[Blocks]
    q_lens: Sequence[int]
    kv_lens: Integers
    offsets: Integers  # its first row; and then the total
    # For each token.
    tokens: Integers
    positions: Integers
    spans: Integers  # the index of its span
    cache_positions: Integers  # unlike `positions`, distinct for the branches of a tree
    parents: Integers | None = None  # within its span, if the draft tokens of some span branch


def make_stream(spans: Sequence[Span], routing: Routing, scoring: bool = False) -> Stream:
    """Flatten the spans into a stream. `scoring` says that some span has targets."""
    if routing.only_outputs_decode:
        return _sorted_stream(_with_outputs_apart(spans), routing, scoring)
    ids, tokens, positions, starts, blocks, sample_at = islice(zip(*spans, strict=True), 6)
    flat_tokens = list(chain.from_iterable(tokens))
    if scoring or len(flat_tokens) > len(spans) or sample_at.count(0) < len(spans):
        return _sorted_stream(spans, routing, scoring)

    # Most steps only decode, and then a span is a token.
    rows = np.arange(len(spans) + 1)
    cache_positions = integers(starts)
    return Stream(
        groups={"decodes": slice(0, len(spans))},
        sample_rows=rows[:-1],
        request_ids=ids,
        blocks=blocks,
        q_lens=[1] * len(spans),
        kv_lens=cache_positions + 1,
        offsets=rows,
        tokens=integers(flat_tokens),
        positions=np.fromiter(map(itemgetter(0), positions), np.int64, len(spans)),
        spans=rows[:-1],
        cache_positions=cache_positions,
    )


def _sorted_stream(spans: Sequence[Span], routing: Routing, scoring: bool) -> Stream:
    kinds = _kinds(spans, routing)
    order = sorted(range(len(spans)), key=kinds.__getitem__)
    in_order = [spans[index] for index in order]
    ids, tokens, positions, starts, blocks, *_ = zip(*in_order, strict=True)

    q_lens = list(map(len, tokens))
    offsets = list(accumulate(q_lens, initial=0))
    first_row_of = dict(zip(order, offsets, strict=False))
    sample_rows = [
        first_row_of[index] + each for index, span in enumerate(spans) for each in span.sampled
    ]
    if scoring:
        for index, span in enumerate(spans):
            sample_rows += range(first_row_of[index], first_row_of[index] + len(span.targets))
    span_of_token = np.repeat(np.arange(len(spans)), q_lens)
    shift = integers(starts) - integers(offsets[:-1])  # from a token's row to its cache position
    return Stream(
        groups=_groups(sorted(kinds), routing),
        sample_rows=integers(sample_rows),
        request_ids=ids,
        blocks=blocks,
        q_lens=q_lens,
        kv_lens=integers(offsets[1:]) + shift,
        offsets=integers(offsets),
        tokens=integers(list(chain.from_iterable(tokens))),
        positions=integers(list(chain.from_iterable(positions))),
        spans=span_of_token,
        cache_positions=np.arange(offsets[-1]) + shift[span_of_token],
        parents=_parents(in_order) if any(map(_branches, spans)) else None,
    )


def _with_outputs_apart(spans: Sequence[Span]) -> list[Span]:
    """Give each generated token that is computed again, after a preemption, a span of its own."""
    spare_ids = count(FIRST_PIECE_ID, -1)
    pieces = []
    for span in spans:
        in_prompt = max(0, span.prompt_length - span.start)
        own = span.useful + span.recomputed
        if len(span.tokens) == 1 or in_prompt >= own:
            pieces.append(span)
            continue
        for first, past in pairwise(sorted({0, *range(in_prompt, own + 1), len(span.tokens)})):
            samples = span.sample_at is not None and first <= span.sample_at < past
            piece = span._replace(
                request_id=span.request_id if past == own else next(spare_ids),
                tokens=span.tokens[first:past],
                positions=span.positions[first:past],
                start=span.start + first,
                sample_at=past - first - 1 if samples else None,
                targets=span.targets[first:past],
            )
            pieces.append(piece)
    return pieces


def _branches(span: Span) -> bool:
    return span.drafts is not None and span.positions[-1] != span.end - 1


def _parents(spans: Sequence[Span]) -> Integers:
    """Return each token's parent within its span. Tokens that are not drafts form a chain."""
    parents: list[int] = []
    for span in spans:
        of_drafts = span.drafts.parents if span.drafts else ()
        parents += range(-1, len(span.tokens) - len(of_drafts) - 1)
        parents += of_drafts
    return integers(parents)


def _kinds(spans: Sequence[Span], routing: Routing) -> list[int]:
    """Return the kind of each span, as an index of KINDS."""
    decode, prompt, chunk = range(len(KINDS))
    kinds = [decode if len(span.tokens) == 1 else chunk if span.start else prompt for span in spans]
    if routing.only_outputs_decode:
        for index, span in enumerate(spans):
            if kinds[index] == decode and span.start < span.prompt_length:
                kinds[index] = chunk
    if routing.prompts_read_cache or (routing.prompts_join_chunks and chunk in kinds):
        kinds = [chunk if kind == prompt else kind for kind in kinds]
    if routing.min_expanding_tokens is not None:
        for index, span in enumerate(spans):
            if len(span.tokens) >= max(2, routing.min_expanding_tokens) and not span.drafts:
                kinds[index] = prompt
    return kinds


def _groups(sorted_kinds: list[int], routing: Routing) -> dict[str, slice]:
    groups = {}
    first = 0
    for kind, members in groupby(sorted_kinds):
        past = first + len(list(members))
        groups[KINDS[kind]] = slice(first, past)
        first = past
    if routing.one_launch and "decodes" in groups and len(groups) > 1:
        return {"mixed": slice(0, len(sorted_kinds))}
    return groups
