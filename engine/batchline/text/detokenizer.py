"""Turns tokens into characters one at a time, by way of the bytes that each stands for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

REPLACEMENT = "\ufffd"
INVALID = "\udcff"  # marks bytes that are no character; unlike U+FFFD, no token can spell it
MAX_UNFINISHED_BYTES = 3

# Byte-level tokenizers write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)
}


class Vocabulary:
    """Looks up the bytes of each token, and is thread-safe."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._pipeline = pipeline
        added = pipeline.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self.special = {index: token.content for index, token in added.items() if token.special}
        self._pieces: dict[int, tuple[bytes, bytes]] = {}

    def piece(self, token: int, opens_text: bool = False) -> bytes:
        """Return a token's bytes. Some tokenizers drop the space that would open a text."""
        if token not in self._pieces:
            self._pieces[token] = self._read(token)
        opening, later = self._pieces[token]
        return opening if opens_text else later

    def _read(self, token: int) -> tuple[bytes, bytes]:
        once = self._pipeline.decode([token], skip_special_tokens=False)
        if REPLACEMENT in once:
            written = str(self._pipeline.id_to_token(token))
            if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", written):
                return bytes.fromhex(byte[1]), bytes.fromhex(byte[1])
            if REPLACEMENT not in written:
                piece = bytes(_BYTE_OF[character] for character in written)
                return piece, piece
        twice = self._pipeline.decode([token, token], skip_special_tokens=False)
        return once.encode(), twice[len(once) :].encode()


class Placed(NamedTuple):
    """A token in a text. Tokens that share a character share its offset."""

    token: int
    piece: bytes  # its bytes, as they read at that place
    offset: int
    completed: str = ""  # the characters that are complete once it is added


class Detokenizer:
    """Follows the text after a prompt, which never ends in bytes that are not a character.

    A character that the prompt began opens this text if it is completed, and is left out if not.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        tail = b""
        for token in reversed(prompt):
            if token not in vocabulary.special:
                tail = vocabulary.piece(token) + tail
            if len(tail) >= MAX_UNFINISHED_BYTES:
                break
        self._opens_text = not tail
        _, self._unfinished = _characters(tail)
        self._begun_in_prompt = bool(self._unfinished)
        self._held = 0  # invalid characters, which wait for a valid one
        self.length = 0  # of the text so far, including the held characters

    def add(self, token: int, spell_special: bool = False) -> Placed:
        piece = self._vocabulary.piece(token, self._opens_text)
        if token in self._vocabulary.special and not spell_special:
            return Placed(token, piece, self.length)
        self._opens_text = self._opens_text and not self._vocabulary.piece(token)

        offset = self.length
        if self._unfinished and not self._begun_in_prompt:
            offset += _characters(self._unfinished + piece[:1])[0].startswith(INVALID)
        fresh, self._unfinished = _characters(self._unfinished + piece)
        if fresh and self._begun_in_prompt:
            fresh = fresh.removeprefix(INVALID)
            self._begun_in_prompt = False
        self.length += len(fresh)

        valid = fresh.rstrip(INVALID)
        completed = self.release() + valid.replace(INVALID, REPLACEMENT) if valid else ""
        self._held += len(fresh) - len(valid)
        return Placed(token, piece, offset, completed)

    def release(self) -> str:
        """Return the invalid characters that have been held back."""
        held, self._held = self._held, 0
        return REPLACEMENT * held


def _characters(data: bytes) -> tuple[str, bytes]:
    """Split UTF-8 into its characters and an ending that may yet become one."""
    text = ""
    while True:
        try:
            return text + data.decode(), b""
        except UnicodeDecodeError as error:
            text += data[: error.start].decode()
            if error.reason == "unexpected end of data":
                return text, data[error.start :]
            text += INVALID
            data = data[error.end :]
