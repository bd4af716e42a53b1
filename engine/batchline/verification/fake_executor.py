"""An executor with no model: it writes into the blocks that it is given, and reads back from there.

Like a key, each entry depends on everything before it: it is the whole context up to its token. So
a wrong block, slot or order of steps gives a wrong token, or fails an assertion here.
"""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from batchline.engine import Clock, Executed
from batchline.scheduling.plan import UNKNOWN, Plan, Span, SpanResult

Context = tuple[int, ...]
Entry = tuple[int, Context]  # with the group of layers that wrote it
NOT_ITS_OWN = (-2,)  # the context of filler


def next_token(context: Sequence[int]) -> int:
    return zlib.crc32(repr(list(context)).encode()) % 5


def expected_output(prompt: Sequence[int], length: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@dataclass
class FakeStep:
    results: list[SpanResult]
    end: float
    clock: Clock

    def result(self) -> Executed:
        self.clock.wait_until(self.end)
        return Executed(self.results)


class FakeExecutor:
    def __init__(
        self, block_size: int, clock: Clock, step_s: float, windows: Sequence[int | None] = (None,)
    ) -> None:
        """Each group of layers has an entry in `windows`, which is None or at least 2."""
        self.windows = windows
        self.block_size = block_size
        self.clock = clock
        self.step_s = step_s
        self.cache: dict[tuple[int, int], Entry] = {}  # by (block, offset)
        self.last_sampled: dict[int, int] = {}  # in the last plan, by request id
        self.busy_until = 0.0

    def submit(self, plan: Plan) -> FakeStep:
        plan = pickle.loads(pickle.dumps(plan))  # as another rank would get it
        written = []
        read = set()
        for span, group in product(plan.spans, range(len(self.windows))):
            written += [self.slot(span, at, group) for at in range(span.start, span.end)]
            read |= {self.slot(span, at, group) for at in self.seen(span, group)}
        assert len(set(written)) == len(written), "two writers"
        assert not read.intersection(written), "a cached slot was overwritten"
        results = [self.run(span) for span in plan.spans]
        self.last_sampled = {
            span.request_id: result.tokens[0]
            for span, result in zip(plan.spans, results, strict=True)
            if result.tokens
        }
        self.busy_until = max(self.busy_until, self.clock.now()) + self.step_s
        return FakeStep(results, self.busy_until, self.clock)

    def run(self, span: Span) -> SpanResult:
        assert span.tokens
        own = span.useful + span.recomputed
        # By the index of their last token. The cached tokens end at -1.
        contexts = {-1: self.read_context(span) if own else NOT_ITS_OWN}
        draft_parents = span.drafts.parents if span.drafts else ()
        parents = [*range(-1, len(span.tokens) - len(draft_parents) - 1), *draft_parents]
        positions = {-1: span.start - 1}
        sampled = []
        for index, (token, parent) in enumerate(zip(span.tokens, parents, strict=True)):
            token = self.last_sampled[span.request_id] if token == UNKNOWN else token
            contexts[index] = (*contexts[parent], token)
            positions[index] = positions[parent] + 1
            assert span.positions[index] == positions[index]
            for group in range(len(self.windows)):
                self.cache[self.slot(span, span.start + index, group)] = (group, contexts[index])
            sampled.append(next_token(contexts[index]))
        return SpanResult() if span.sample_at is None else self.result_of(span, sampled)

    def result_of(self, span: Span, sampled: list[int]) -> SpanResult:
        """Return a span's result, given the successor of each of its tokens."""
        return SpanResult(tokens=tuple(sampled[index] for index in span.sampled))

    def read_context(self, span: Span) -> Context:
        if span.start == 0:
            return ()
        _, context = self.cache[self.slot(span, span.start - 1, 0)]
        assert len(context) == span.start
        for group in range(len(self.windows)):
            for at in self.seen(span, group):
                assert self.cache[self.slot(span, at, group)] == (group, context[: at + 1])
        return context

    def seen(self, span: Span, group: int) -> range:
        window = self.windows[group]
        return range(max(0, span.start - window + 1) if window else 0, span.start)

    def slot(self, span: Span, at: int, group: int) -> tuple[int, int]:
        index, offset = divmod(at, self.block_size)
        return span.blocks[index * len(self.windows) + group], offset
