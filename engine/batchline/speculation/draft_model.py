"""Guesses with a smaller model.

It has a cache of its own but the target's block tables, and computes every span that the target
does. So chunks, preemption and shared prefixes need no second bookkeeping. It also samples with the
target's random numbers, so the two agree wherever their distributions nearly do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from batchline.checks import SettingError
from batchline.engine import Executor
from batchline.scheduling.plan import Plan, Room, Span, SpanResult
from batchline.scheduling.request import Request
from batchline.spec.files import ModelFiles
from batchline.spec.model import ModelSpec
from batchline.speculation.trees import with_guesses

MAX_PADDING = 1024  # rows; for models that have no tokenizers to compare


class Growing:
    """One request's branches. They part at the first token, and then each takes its own sample."""

    def __init__(self, span: Span, room: Room, first: SpanResult) -> None:
        self.span = _with_logprobs(span, None)
        self.room = room
        choices = list(first.logprobs[0]) if first.logprobs else first.tokens  # its sample leads
        self.branches = [[token] for token in choices[: room.tokens // room.depth]]

    @property
    def length(self) -> int:
        return len(self.branches[0])

    def next_span(self) -> Span:
        """A tree is computed anew each time, since a token's ancestors must be in its own chunk."""
        if len(self.branches) == 1:
            return self._alone(self.branches[0][-1], at=self.span.end + self.length - 1)
        root = self._alone(self.span.tokens[-1], at=self.span.end - 1)
        return with_guesses(root, self.branches, self.room)

    def add(self, result: SpanResult) -> None:
        length = self.length
        leaves = result.tokens if len(self.branches) == 1 else result.tokens[length::length]
        for branch, token in zip(self.branches, leaves, strict=True):
            branch.append(token)

    def _alone(self, token: int, at: int) -> Span:
        return self.span._replace(tokens=(token,), positions=(at,), start=at, sample_at=0)


class ModelDrafter:
    def __init__(self, executor: Executor, branches: int, has_cache: bool = True) -> None:
        self._has_cache = has_cache
        self.executor = executor
        self._alternatives = branches if branches > 1 else None

    def extend(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        rooms = plan.room or {}
        spans = [self._for_first_pass(span, span.request_id in rooms) for span in plan.spans]
        trees = {
            span.request_id: Growing(span, rooms[span.request_id], result)
            for span, result in zip(spans, self._run(spans), strict=True)
            if span.request_id in rooms
        }
        while growing := [tree for tree in trees.values() if tree.length < tree.room.depth]:
            results = self._run([tree.next_span() for tree in growing])
            for tree, result in zip(growing, results, strict=True):
                tree.add(result)
        extended = [
            self._with_tree(span, trees[span.request_id]) if span.request_id in trees else span
            for span in plan.spans
        ]
        return plan._replace(spans=tuple(extended))

    def _for_first_pass(self, span: Span, has_room: bool) -> Span:
        if not has_room:
            return span._replace(sample_at=None, targets=())
        return _with_logprobs(span, self._alternatives)

    def _run(self, spans: Sequence[Span]) -> Sequence[SpanResult]:
        return self.executor.submit(Plan(tuple(spans))).result().results

    def _with_tree(self, span: Span, tree: Growing) -> Span:
        extended = with_guesses(span, tree.branches, tree.room)
        if not (self._has_cache and extended.guesses):
            return extended
        # Our cache has no key for a last guess. If that is right, the next step computes it.
        return extended._replace(guesses=extended.guesses._replace(in_place=tree.length - 1))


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
