"""Incremental text: never half a character, and never any part of a stop string."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 4  # enough for any one character
SEARCHED_TOKENS = 64

Decode = Callable[[Sequence[int]], str]


class TextStream:
    """`special` spells the tokens that `decode` leaves out, so that stop strings can hold them."""

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int],
        stops: Sequence[str],
        special: Mapping[int, str] | None = None,
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._special = special or {}
        # Some tokenizers drop a leading space, so new tokens are decoded behind ones already read.
        self._read = self._whole_characters_of(prompt)
        self._pending: list[int] = []
        self._pending_shown = 0  # characters of the pending tokens that are already in `_text`
        self._text = ""
        self._spelled = ""  # `_text` with its special tokens
        self._special_spans: list[range] = []  # where they are in `_spelled`

    def add(self, token: int) -> bool:
        """True if the token completes a stop string. The text then ends before that string."""
        known = len(self._text)
        known_spelled = len(self._spelled)
        if token in self._special:
            self._spelled += self._special[token]
            self._special_spans.append(range(known_spelled, len(self._spelled)))
        else:
            fresh = self._decode_next(token)
            self._text += fresh
            self._spelled += fresh
        starts = self._stops_in(self._text, known)
        starts += map(self._place_in_text, self._stops_in(self._spelled, known_spelled))
        if starts:
            self._text = self._text[: min(starts)]
        return bool(starts)

    def text(self, finished: bool) -> str:
        """While running, an ending that could grow into a stop string is held back."""
        if finished or not self._stops:
            return self._text
        held = self._unfinished_stop(self._text)
        held_spelled = self._unfinished_stop(self._spelled)
        return self._text[: min(held, self._place_in_text(held_spelled))]

    def _whole_characters_of(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last few tokens that neither start nor end inside a character."""
        ordinary = (token for token in reversed(prompt) if token not in self._special)
        tail = list(islice(ordinary, SEARCHED_TOKENS))[::-1]
        for end in range(len(tail), 0, -1):
            for start in range(max(0, end - CONTEXT_TOKENS), end):
                if INCOMPLETE not in self._decode(tail[start:end]):
                    return tail[start:end]
        return []

    def _decode_next(self, token: int) -> str:
        """The characters that the token completes."""
        self._pending.append(token)
        already_read = len(self._decode(self._read))
        fresh = self._decode(self._read + self._pending)[already_read:]
        complete = fresh.rstrip(INCOMPLETE)
        unseen = complete[self._pending_shown :]
        self._pending_shown += len(unseen)
        if fresh and complete == fresh:
            self._read = self._pending
            self._pending = []
            self._pending_shown = 0
        return unseen

    def _stops_in(self, text: str, known: int) -> list[int]:
        """Where stop strings start. The first `known` characters hold no whole one."""
        starts = [text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        return [start for start in starts if start >= 0]

    def _unfinished_stop(self, text: str) -> int:
        """Where an ending that could grow into a stop string starts, or else the text's length."""
        longest_stop = max(map(len, self._stops))
        for start in range(max(0, len(text) - longest_stop), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _place_in_text(self, place: int) -> int:
        """From a place in `_spelled`."""
        before = (span for span in self._special_spans if span.start < place)
        return place - sum(min(span.stop, place) - span.start for span in before)
