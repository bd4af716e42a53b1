"""The two sources of draft tokens: n-gram lookup, and a smaller model."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice

from batchline.checks import SettingError
from batchline.engine import Executor
from batchline.scheduling.plan import Lookahead, Plan, Span, SpanResult
from batchline.scheduling.request import Request
from batchline.spec.files import ModelFiles
from batchline.spec.model import ModelSpec
from batchline.speculation.trees import Branch, with_draft_tokens

MAX_NGRAM = 4
MIN_NGRAM = 2  # one token alone is right too seldom to pay
MAX_MATCHES = 64  # to look at, for branches that differ
MAX_PADDING = 1024  # rows; for models that have no tokenizers to compare


class NgramDrafter:
    """Drafts what followed the request's last few tokens earlier in its own text."""

    def __init__(self, branches: int) -> None:
        self._branches = branches
        # Each request's tokens as characters, which `str.rfind` searches at the speed of C.
        self._texts: dict[Request, str] = {}

    def extend(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        if not plan.lookahead:
            return plan
        self._texts = {requests[each]: self._text_of(requests[each]) for each in plan.lookahead}
        spans = list(plan.spans)
        for index, span in enumerate(spans):
            if lookahead := plan.lookahead.get(span.request_id):
                branches = self._lookup(requests[span.request_id], lookahead.depth)
                spans[index] = with_draft_tokens(span, branches, lookahead)
        return plan._replace(spans=tuple(spans))

    def _text_of(self, request: Request) -> str:
        """Extend the request's cached text. Its tokens only grow, or are drawn again the same."""
        known = self._texts.get(request, "")[: request.num_tokens]
        new = request.tokens(len(known), request.num_tokens)
        return known + "".join([chr(token % sys.maxunicode) for token in new])

    def _lookup(self, request: Request, depth: int) -> list[Branch]:
        branches: list[Branch] = []
        for start in islice(_after_matches(self._texts[request]), MAX_MATCHES):
            following = request.tokens(start, start + depth)
            branch = tuple(islice(cycle(following), depth))  # a loop may be shorter than a draft
            if branch not in branches:
                branches.append(branch)
            if len(branches) == self._branches:
                break
        return branches


def _after_matches(text: str) -> Iterator[int]:
    """Yield where each earlier copy of the text's ending ends, longest first and then latest."""
    for length in range(MAX_NGRAM, MIN_NGRAM - 1, -1):
        ending = text[-length:]
        limit = len(text) - 1
        while (found := text.rfind(ending, 0, limit)) >= 0:
            yield found + length
            limit = found + length - 1


class DraftTree:
    """One request's draft branches, which part at the first token and then each take a sample."""

    def __init__(self, span: Span, lookahead: Lookahead, first: SpanResult) -> None:
        self.span = _with_logprobs(span, None)
        self.lookahead = lookahead
        choices = list(first.logprobs[0]) if first.logprobs else first.tokens  # its sample leads
        self.branches = [[token] for token in choices[: lookahead.tokens // lookahead.depth]]

    @property
    def length(self) -> int:
        return len(self.branches[0])

    def next_span(self) -> Span:
        """Return the next pass's span. A tree is run whole, as ancestors must be in the chunk."""
        if len(self.branches) == 1:
            return self._alone(self.branches[0][-1], at=self.span.end + self.length - 1)
        root = self._alone(self.span.tokens[-1], at=self.span.end - 1)
        return with_draft_tokens(root, self.branches, self.lookahead)

    def add(self, result: SpanResult) -> None:
        length = self.length
        leaves = result.tokens if len(self.branches) == 1 else result.tokens[length::length]
        for branch, token in zip(self.branches, leaves, strict=True):
            branch.append(token)

    def _alone(self, token: int, at: int) -> Span:
        return self.span._replace(tokens=(token,), positions=(at,), start=at, sample_at=0)


class ModelDrafter:
    """Drafts with a smaller model.

    It has a cache of its own but the target's block tables, and computes every span that the
    target does. So chunks, preemption and shared prefixes need no second bookkeeping. It samples
    with the target's random numbers, so the two agree wherever their distributions nearly do.
    """

    def __init__(self, executor: Executor, branches: int, has_cache: bool = True) -> None:
        self._has_cache = has_cache
        self.executor = executor
        self._alternatives = branches if branches > 1 else None

    def extend(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        lookahead = plan.lookahead or {}
        spans = [self._for_first_pass(span, span.request_id in lookahead) for span in plan.spans]
        trees = {
            span.request_id: DraftTree(span, lookahead[span.request_id], result)
            for span, result in zip(spans, self._run(spans), strict=True)
            if span.request_id in lookahead
        }
        while growing := [tree for tree in trees.values() if tree.length < tree.lookahead.depth]:
            results = self._run([tree.next_span() for tree in growing])
            for tree, result in zip(growing, results, strict=True):
                tree.add(result)
        extended = [
            self._with_tree(span, trees[span.request_id]) if span.request_id in trees else span
            for span in plan.spans
        ]
        return plan._replace(spans=tuple(extended))

    def _for_first_pass(self, span: Span, drafts: bool) -> Span:
        if not drafts:
            return span._replace(sample_at=None, targets=())
        return _with_logprobs(span, self._alternatives)

    def _run(self, spans: Sequence[Span]) -> Sequence[SpanResult]:
        return self.executor.submit(Plan(tuple(spans))).result().results

    def _with_tree(self, span: Span, tree: DraftTree) -> Span:
        extended = with_draft_tokens(span, tree.branches, tree.lookahead)
        if not (self._has_cache and extended.drafts):
            return extended
        # Our cache lacks the last draft token's key, so if accepted it is computed again.
        return extended._replace(drafts=extended.drafts._replace(in_place=tree.length - 1))


def _with_logprobs(span: Span, alternatives: int | None) -> Span:
    if span.params.logprobs == alternatives:
        return span
    return span._replace(params=replace(span.params, logprobs=alternatives))


def require_same_vocabulary(target: ModelSpec, draft: ModelSpec) -> None:
    """Refuse a draft whose ids mean other tokens. The sizes of one family pad them differently."""
    if draft.vocab == target.vocab:
        return
    sizes = f"draft_model has a vocabulary of {draft.vocab}, but the model's is {target.vocab}"
    ours = _token_ids(target)
    theirs = _token_ids(draft)
    if ours is None or theirs is None:
        if abs(draft.vocab - target.vocab) > MAX_PADDING:
            raise SettingError(f"{sizes}: padding explains a difference of at most {MAX_PADDING}")
    elif ours != theirs:
        raise SettingError(f"{sizes}, and their tokenizers differ")


def _token_ids(spec: ModelSpec) -> dict[str, int] | None:
    """Return the id of each token but the added ones, or None if no tokenizer is at hand."""
    files = ModelFiles(*spec.source) if spec.source else None
    if files is None or not files.find("tokenizer.json"):
        return None
    from tokenizers import Tokenizer

    with files.blaming("tokenizer.json"):
        tokenizer = Tokenizer.from_str(files.read_text("tokenizer.json"))
    return dict(tokenizer.get_vocab(with_added_tokens=False))
