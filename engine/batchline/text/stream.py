"""Incremental text: never half a character, and never any part of a stop string."""

from collections.abc import Sequence

from batchline.text.detokenizer import Detokenizer, Vocabulary
from batchline.text.reasoning import ReplyFormat, chat_format


class TextStream:
    """A reply's text. In a chat that is the answer alone, and stop strings see no reasoning."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str],
        chat: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt)
        self._format = chat_format(vocabulary, prompt) if chat else ReplyFormat()
        self._stops = stops
        self._text = ""
        self._spelled = ""  # `_text` with its special tokens, which stop strings can hold
        self._special_spans: list[range] = []  # where they are in `_spelled`

    @property
    def reasoning(self) -> str:
        return self._format.reasoning

    def add(self, token: int) -> bool:
        """True if the token completes a stop string. The text then ends before that string."""
        known = len(self._text)
        known_spelled = len(self._spelled)
        is_marker = self._format.take_marker(token)
        if is_marker:  # no character runs on from one part into the next
            self._detokenizer = Detokenizer(self._vocabulary)
        if is_marker or token in self._vocabulary.special:
            self._spelled += self._vocabulary.piece(token, opens_text=True).decode()
            self._special_spans.append(range(known_spelled, len(self._spelled)))
        else:
            fresh = self._format.take_text(self._detokenizer.add(token).completed)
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
