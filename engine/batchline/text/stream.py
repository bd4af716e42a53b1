"""Incremental text: never half a character, and never any part of a stop string."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 4


class TextStream:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        # Some tokenizers drop a leading space, so new tokens are decoded behind ones already read.
        context = list(prompt[-CONTEXT_TOKENS:])
        self._read = [] if INCOMPLETE in decode(context) else context
        self._pending: list[int] = []
        self._pending_shown = (
            0  # characters of the pending tokens that are complete, and in `_text`
        )
        self._text = ""

    def add(self, token: int) -> bool:
        """True if the token completes a stop string. The text then ends before that string."""
        self._pending.append(token)
        fresh = self._decode(self._read + self._pending)[len(self._decode(self._read)) :]
        complete, known = fresh.rstrip(INCOMPLETE), len(self._text)
        self._text += complete[self._pending_shown :]
        self._pending_shown = max(self._pending_shown, len(complete))
        if fresh and complete == fresh:
            self._read, self._pending, self._pending_shown = self._pending, [], 0
        found = [
            at
            for stop in self._stops
            if (at := self._text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if found:
            self._text = self._text[: min(found)]
        return bool(found)

    def text(self, finished: bool) -> str:
        """While running, an ending that could grow into a stop string is held back."""
        text = self._text
        if not finished:
            for start in range(
                max(0, len(text) - max(map(len, self._stops), default=0)), len(text)
            ):
                if any(stop.startswith(text[start:]) for stop in self._stops):
                    return text[:start]
        return text
