"""The `logprobs` object of /v1/completions, which names tokens by their text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchline.serving.errors import JsonObject
from batchline.text.stream import INCOMPLETE
from batchline.text.tokenizer import Tokenizer

LONGEST_RUN = 16  # of tokens that end inside a character, which invalid bytes would prolong


class Scored(NamedTuple):
    token: int
    logprobs: Mapping[int, float] | None  # its own, then the alternatives'
    offset: int  # in the choice's text


class Spelling:
    """Tokens as they read in mid-text: some tokenizers drop a space at the start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.spell(self._anchor))
        self._known: dict[int, str] = {}

    def of_run(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.spell([*self._anchor, *tokens])[self._anchor_length :]

    def of(self, token: int) -> str:
        if token not in self._known:
            self._known[token] = self.of_run([token])
        return self._known[token]

    def is_special(self, token: int) -> bool:
        return self._tokenizer.decode([token]) != self._tokenizer.spell([token])

    def table(self, rows: Sequence[Scored]) -> JsonObject:
        return {
            "tokens": [self._name(row.token) for row in rows],
            "token_logprobs": [row.logprobs[row.token] if row.logprobs else None for row in rows],
            "top_logprobs": [self._by_name(row.logprobs) if row.logprobs else None for row in rows],
            "text_offset": [row.offset for row in rows],
        }

    def _name(self, token: int) -> str:
        text = self.of(token)
        return text if text and INCOMPLETE not in text else f"token_id:{token}"

    def _by_name(self, logprobs: Mapping[int, float]) -> JsonObject:
        """No two share a name, or a client could take a token for the likeliest when it is not."""
        named: JsonObject = {}
        for token, logprob in logprobs.items():
            name = self._name(token)
            named[f"token_id:{token}" if name in named else name] = logprob
        return named


class Cursor:
    """Follows tokens through a text. Tokens that share a character share its offset."""

    def __init__(self, spelling: Spelling, start: int = 0, prompt_text: str | None = None) -> None:
        self._spelling = spelling
        self._place = start
        self._prompt_text = prompt_text
        self._run: list[int] = []

    def offset_of(self, token: int) -> int:
        """Where the token starts. The cursor moves past it."""
        text = self._spelling.of(token)
        if INCOMPLETE not in text:
            self._end_run()
            offset = self._place
            self._place += self._width(token, text)
            return offset
        offset = self._place
        self._run.append(token)
        complete = not self._spelling.of_run(self._run).endswith(INCOMPLETE)
        if complete or len(self._run) == LONGEST_RUN:
            self._end_run()
        return offset

    def _end_run(self) -> None:
        if self._run:
            self._place += len(self._spelling.of_run(self._run))
            self._run = []

    def _width(self, token: int, text: str) -> int:
        """A prompt lacks the special tokens and the space that its tokenizer added."""
        if self._prompt_text is not None:
            for written in (text, text.removeprefix(" ")):
                if self._prompt_text.startswith(written, self._place):
                    return len(written)
        return 0 if self._spelling.is_special(token) else len(text)
