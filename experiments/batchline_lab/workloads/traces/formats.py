"""Recognises a trace's format, and what each column holds, from the columns' names."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# Names are compared in lower case, without spaces or punctuation.
ALIASES = {
    "time": "timestamp timestamps timestampms time arrivedat arrival arrivals arrivaltime",
    "input": (
        "contexttokens numprefilltokens inputlength requesttokens inputlen inputtokens "
        "prompttokens promptlen"
    ),
    "output": (
        "generatedtokens numdecodetokens outputlength responsetokens outputlen outputtokens "
        "maxtokens maxnewtokens completiontokens"
    ),
    "hashes": "hashids",
    "prompt": "prompt text promptids prompttokenids",
    "conversation": "conversations",
}
FIELD_OF = {alias: field for field, aliases in ALIASES.items() for alias in aliases.split()}
FORMAT_BY_COLUMN = {"contexttokens": "Azure", "arrivedat": "Vidur", "conversations": "ShareGPT"}
EXPECTED = (
    "expected prompt and output lengths (such as ContextTokens, GeneratedTokens), "
    "`prompt` or `conversations`"
)


class Format(NamedTuple):
    name: str
    time_unit: str | None  # of numeric times, where it is known
    hash_tokens: int = 0  # that one hash covers


def normalise(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def field_of(name: str) -> str | None:
    return FIELD_OF.get(normalise(name))


def is_header(names: Iterable[str]) -> bool:
    fields = set(map(field_of, names))
    return {"input", "output"} <= fields or "prompt" in fields or "conversation" in fields


def recognise(column_names: Iterable[str]) -> Format:
    names = set(map(normalise, column_names))
    unit = _time_unit(names)
    if {"hashids", "chatid"} <= names:
        return Format("Qwen-Bailian", unit or "s", hash_tokens=16)
    if "hashids" in names:
        return Format("Mooncake", unit or "ms", hash_tokens=512)
    if "requesttokens" in names:
        return Format("BurstGPT", unit or "s")
    for column, name in FORMAT_BY_COLUMN.items():
        if column in names:
            return Format(name, unit)
    has_prompts = "prompt" in map(field_of, names)
    return Format("prompts" if has_prompts else "lengths", unit)


def _time_unit(names: set[str]) -> str | None:
    if "timestampms" in names:
        return "ms"
    if names & {"timestamp", "time"}:  # traces use these for either unit
        return None
    return "s"
