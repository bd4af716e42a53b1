"""The tokens of prompts: real text for `chat`, and reproducible noise where only lengths are known."""

import re
import zlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

Encode = Callable[[str], list[int]]
BYTES_PER_TOKEN = 4


class SyntheticPrompt(Sequence[int]):
    """Tokens made on demand, so that a simulation of a long trace holds none.

    Segment i, of `segment_tokens`, follows from `segments[i]`: prompts with equal ids share those tokens.
    Whatever comes after the listed segments follows from `own`.
    """

    __slots__ = ("_length", "_own", "_segment_tokens", "_segments", "_vocab")

    def __init__(
        self,
        length: int,
        vocab: int,
        own: int,
        segments: Sequence[int] = (),
        segment_tokens: int = 0,
    ) -> None:
        self._length, self._vocab, self._own = length, vocab, own
        self._segments, self._segment_tokens = segments, segment_tokens or 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        wanted = range(self._length)[index]
        if isinstance(wanted, int):
            return self[wanted : wanted + 1][0]
        position = np.arange(wanted.start, wanted.stop, wanted.step)
        seeds = np.array(
            [2 * seed % 2**64 for seed in self._segments] + [(2 * self._own + 1) % 2**64], np.uint64
        )
        mixed = seeds[np.minimum(position // self._segment_tokens, len(seeds) - 1)] * np.uint64(
            0x9E3779B97F4A7C15
        )
        mixed += position.astype(np.uint64)
        for shift, odd in (
            (30, 0xBF58476D1CE4E5B9),
            (27, 0x94D049BB133111EB),
        ):  # SplitMix64's constants
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(odd)
        return ((mixed >> np.uint64(32)) % np.uint64(self._vocab)).tolist()


def text_prompts(
    lengths: Sequence[int], shared_prefix: int, encode: Encode, random: np.random.Generator
) -> list[list[int]]:
    """Each is a numbered extract of passages.txt, from the start of a sentence, cut to its length."""
    text = files(__package__).joinpath("passages.txt").read_text("utf-8")
    sentences = [encode(f" {sentence}") for sentence in re.split(r"(?<=[.?])\s+", text.strip())]

    def extract(opening: str, first: int, length: int) -> list[int]:
        tokens = encode(opening)
        while len(tokens) < length:
            tokens += sentences[first % len(sentences)]
            first += 1
        return tokens[:length]

    prefix = extract("Background:", 0, min(shared_prefix, max(lengths)))
    starts = random.integers(len(sentences), size=len(lengths))
    return [
        prefix[:length]
        + extract(f"{number}. Continue this text.", int(start), max(0, length - len(prefix)))
        for number, (length, start) in enumerate(zip(lengths, starts, strict=True), 1)
    ]


def estimating_encoder(vocab: int) -> Encode:
    """Stands in for a tokenizer that is not at hand. Texts that share a prefix still share tokens."""

    def encode(text: str) -> list[int]:
        raw = text.encode()
        return [
            zlib.crc32(raw[at : at + BYTES_PER_TOKEN]) % vocab
            for at in range(0, len(raw), BYTES_PER_TOKEN)
        ]

    return encode
