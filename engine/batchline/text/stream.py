"""Incremental text: never half a character, and never any part of a stop string."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 4


class TextStream:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
    ) -> None:
        self._decode = decode
        self._stops = stops
        # Some tokenizers drop a leading space, so new tokens are decoded behind ones already read.
        context = list(prompt[-CONTEXT_TOKENS:])
        self._read = [] if INCOMPLETE in decode(context) else context
        self._pending: list[int] = []
        self._pending_shown = 0  # characters of the pending tokens that are already in `_text`
        self._text = ""

    def add(self, token: int) -> bool:
        """True if the token completes a stop string. The text then ends before that string."""
        known = len(self._text)
        self._pending.append(token)
        already_read = len(self._decode(self._read))
        fresh = self._decode(self._read + self._pending)[already_read:]
        complete = fresh.rstrip(INCOMPLETE)
        self._text += complete[self._pending_shown :]
        self._pending_shown = max(self._pending_shown, len(complete))
        if fresh and complete == fresh:
            self._read = self._pending
            self._pending = []
            self._pending_shown = 0
        return self._cut_at_a_stop(known)

    def text(self, finished: bool) -> str:
        """While running, an ending that could grow into a stop string is held back."""
        text = self._text
        if finished:
            return text
        longest_stop = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest_stop), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

    def _cut_at_a_stop(self, known: int) -> bool:
        """The first `known` characters hold no whole stop string."""
        starts = [self._text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        found = [start for start in starts if start >= 0]
        if found:
            self._text = self._text[: min(found)]
        return bool(found)
