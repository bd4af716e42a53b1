"""A reply's text as it grows: whole characters, no part of a stop string, and reasoning apart."""

from collections.abc import Sequence

from batchline.text.detokenizer import Detokenizer, Vocabulary

THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
RECIPIENT = " to="  # in a Harmony header, it makes the message a tool call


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
        """Add a token, and return whether it completes a stop string, where the text then ends."""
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
        """Return the text, less any ending that could still grow into a stop string."""
        if finished or not self._stops:
            return self._text
        held = self._unfinished_stop(self._text)
        held_spelled = self._unfinished_stop(self._spelled)
        return self._text[: min(held, self._place_in_text(held_spelled))]

    def _stops_in(self, text: str, known: int) -> list[int]:
        """Return where stop strings start, given that none ends in the first `known` characters."""
        starts = [text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        return [start for start in starts if start >= 0]

    def _unfinished_stop(self, text: str) -> int:
        """Return where an ending that could grow into a stop string starts, or else the length."""
        longest_stop = max(map(len, self._stops))
        for start in range(max(0, len(text) - longest_stop), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _place_in_text(self, place: int) -> int:
        """Convert an index into `_spelled` to one into `_text`."""
        before = (span for span in self._special_spans if span.start < place)
        return place - sum(min(span.stop, place) - span.start for span in before)


class ReplyFormat:
    """Tells a chat model's reasoning from its answer. In this base format, all is the answer."""

    reasoning = ""

    def take_marker(self, token: int) -> bool:
        """Return whether the token is part of the format, and so of no text."""
        return False

    def take_text(self, text: str) -> str:
        """Return what this text adds to the answer."""
        return text


class Tagged(ReplyFormat):
    """Reasoning comes first, between two tags. A chat template may write the first, or both."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], opening: int, closing: int
    ) -> None:
        self._opening = opening
        self._closing = closing
        visible = (token for token in reversed(prompt) if vocabulary.piece(token).strip())
        self._thinking = next(visible, None) == opening
        self._answering = False
        self._thought = ""

    def take_marker(self, token: int) -> bool:
        if self._answering or token not in (self._opening, self._closing):
            return False
        self._thinking = token == self._opening
        return True

    def take_text(self, text: str) -> str:
        # Templates put newlines around the tags, and add them again when a reply is sent back.
        if self._thinking:
            self._thought += text
            self.reasoning = self._thought.strip("\n")
            return ""
        if not self._answering:
            text = text.lstrip("\n")
            self._answering = bool(text.strip())
        return text


class Harmony(ReplyFormat):
    """gpt-oss writes messages: <|start|>role<|channel|>channel<|message|>text<|end|>."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        names = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
        self._markers = {vocabulary.added[name]: name for name in names if name in vocabulary.added}
        self._header: str | None = None  # while one is being written
        self._thinking = False
        self._answered = False
        self._separator = ""

        # The prompt has begun the first message.
        start = vocabulary.added.get("<|start|>")
        starts = (place for place in reversed(range(len(prompt))) if prompt[place] == start)
        for token in prompt[next(starts, len(prompt)) :]:
            if not self.take_marker(token) and self._header is not None:
                self._header += vocabulary.piece(token).decode(errors="replace")
        # What follows the role, until a marker shows that the model keeps to the format.
        self._unmarked = "" if self._header == "assistant" else None

    def take_marker(self, token: int) -> bool:
        marker = self._markers.get(token)
        if marker is None:
            return False
        self._unmarked = None
        if marker == "<|message|>":
            self._begin_message(self._header or "")
        elif marker in ("<|start|>", "<|end|>"):
            self._header = ""
        else:
            self._header = (self._header or "") + marker
        return True

    def take_text(self, text: str) -> str:
        if self._header is not None:
            self._header += text
            if self._unmarked is None:
                return ""
            self._unmarked += text
            if RECIPIENT.startswith(self._unmarked[: len(RECIPIENT)]) or self._unmarked.isspace():
                return ""
            text = self._unmarked
            self._header = None
        if not text:
            return ""
        text = self._separator + text
        self._separator = ""
        if self._thinking:
            self.reasoning += text
            return ""
        self._answered = True
        return text

    def _begin_message(self, header: str) -> None:
        """Route a message by its header. Commentary is for the user, unless it calls a tool."""
        channel = header.partition("<|channel|>")[2].strip()
        for_user = not channel or channel.startswith(("final", "commentary"))
        self._thinking = not for_user or RECIPIENT in header
        follows_another = self.reasoning if self._thinking else self._answered
        self._separator = "\n" if follows_another else ""
        self._header = None


def chat_format(vocabulary: Vocabulary, prompt: Sequence[int]) -> ReplyFormat:
    """Return the format that the vocabulary's added tokens show the model to write in."""
    added = vocabulary.added
    if "<|channel|>" in added and "<|message|>" in added:
        return Harmony(vocabulary, prompt)
    for opening, closing in THINKING_TAGS:
        if opening in added and closing in added:
            return Tagged(vocabulary, prompt, opening=added[opening], closing=added[closing])
    return ReplyFormat()
