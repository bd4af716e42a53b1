"""Recognises a trace's format from its column names, and turns one record into a request."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from batchline_lab.workloads.traces.source import TraceError
from batchline_lab.workloads.traces.values import (
    is_date,
    parse_count,
    parse_date,
    parse_ids,
    parse_number,
)

# Names are compared in lower case, without spaces or punctuation.
ALIASES = {
    "time": "timestamp timestamps timestampms time arrivedat arrival arrivals arrivaltime",
    "input": "contexttokens numprefilltokens inputlength requesttokens inputlen inputtokens prompttokens promptlen",
    "output": "generatedtokens numdecodetokens outputlength responsetokens outputlen outputtokens "
    "maxtokens maxnewtokens completiontokens",
    "hashes": "hashids",
    "prompt": "prompt text promptids prompttokenids",
    "conversation": "conversations",
}
FIELD_OF = {alias: field for field, aliases in ALIASES.items() for alias in aliases.split()}
SECONDS_PER = {"s": 1.0, "ms": 1e-3}
EXPECTED = "expected prompt and output lengths (such as ContextTokens, GeneratedTokens), `prompt` or `conversations`"


class Row(NamedTuple):
    time: float | None  # seconds, from any origin
    input_len: int
    output_len: int | None  # None where the trace does not say
    hashes: tuple[int, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    reply: str | None = None  # its token count is the output length


def normalise(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def is_header(names: Iterable[str]) -> bool:
    fields = {FIELD_OF.get(normalise(name)) for name in names}
    return {"input", "output"} <= fields or bool({"prompt", "conversation"} & fields)


class TraceClock:
    """Reads one file's times. Dates count from the first, which keeps their microseconds exact."""

    def __init__(self, unit: str | None, delimiter: str) -> None:
        self._seconds_per, self._delimiter = SECONDS_PER.get(unit or ""), delimiter
        self._origin: datetime | None = None

    def seconds(self, value: Any) -> float:
        if is_date(value):
            moment = parse_date(value)
            self._origin = self._origin or moment
            if (moment.tzinfo is None) != (self._origin.tzinfo is None):
                raise ValueError("ambiguous: some times have a zone and some do not")
            return (moment - self._origin).total_seconds()
        number = parse_number(value, self._delimiter)
        if self._origin is not None:
            raise ValueError(f"{value!r} is a number, but earlier times are dates")
        if self._seconds_per is None:
            raise ValueError(
                f"the unit of {value!r} is ambiguous: set workload.time_unit to s or ms"
            )
        return number * self._seconds_per


class Layout:
    """Which column holds what. `keys` maps each name in the file to the key that fetches it from a record."""

    def __init__(
        self,
        path: Path,
        line: int,
        keys: Iterable[tuple[str, Any]],
        time_unit: str | None,
        delimiter: str = ",",
    ) -> None:
        self.path, self.delimiter = path, delimiter
        self.columns: dict[str, tuple[str, Any]] = {}
        names = set()
        for name, key in keys:
            names.add(normalise(name))
            if field := FIELD_OF.get(normalise(name)):
                if field in self.columns:
                    raise TraceError(
                        path,
                        f"ambiguous: it means the same as {self.columns[field][0]!r}",
                        line,
                        name,
                    )
                self.columns[field] = (name, key)
        if not is_header(names):
            raise TraceError(path, f"{EXPECTED}; found {sorted(names)[:12]}", line)
        self.format, unit, self.hash_tokens = _recognise(names)
        self.clock = TraceClock(time_unit or unit, delimiter)
        parsers: dict[str, Callable[[Any], Any]] = {
            "time": lambda value: self.clock.seconds(value),
            "input": self._parse_count,
            "output": self._parse_count,
            "hashes": parse_ids,
            "prompt": _parse_prompt,
            "conversation": _first_exchange,
        }
        self._readers = [
            (field, name, key, parsers[field]) for field, (name, key) in self.columns.items()
        ]

    def read(self, record: Any, line: int) -> Row:
        found = {}
        for field, name, key, parse in self._readers:
            try:
                found[field] = parse(record[key])
            except LookupError:
                raise TraceError(self.path, "the value is missing", line, name) from None
            except ValueError as error:
                raise TraceError(self.path, str(error), line, name) from None
        prompt, reply = found.get("conversation") or (found.get("prompt"), None)
        return Row(
            found.get("time"),
            found.get("input", 0),
            found.get("output"),
            found.get("hashes", ()),
            prompt,
            reply,
        )

    def _parse_count(self, value: Any) -> int:
        return parse_count(value, self.delimiter)


def _recognise(names: set[str]) -> tuple[str, str | None, int]:
    """The format, the unit of its numeric times if that is known, and the tokens that one hash covers."""
    unit = "ms" if "timestampms" in names else None if names & {"timestamp", "time"} else "s"
    if "hashids" in names:
        return (
            ("Qwen-Bailian", unit or "s", 16)
            if "chatid" in names
            else ("Mooncake", unit or "ms", 512)
        )
    if "requesttokens" in names:
        return "BurstGPT", unit or "s", 0
    marks = {"contexttokens": "Azure", "arrivedat": "Vidur", "conversations": "ShareGPT"}
    generic = "prompts" if "prompt" in map(FIELD_OF.get, names) else "lengths"
    return next((name for mark, name in marks.items() if mark in names), generic), unit, 0


def _parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{str(value)[:40]!r} is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not valid Unicode; save the file as UTF-8") from None
    return value


def _parse_prompt(value: Any) -> str | tuple[int, ...]:
    return parse_ids(value) if isinstance(value, list) else _parse_text(value)


def _first_exchange(turns: Any) -> tuple[str, str]:
    """The first human turn and the reply to it. A conversation with no such pair counts as a failed request."""
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and {"from", "value"} <= turn.keys() for turn in turns
    ):
        raise ValueError("expected a list of turns, each with `from` and `value`")
    for asked, answered in pairwise(turns):
        asker, answerer = (normalise(str(turn["from"])) for turn in (asked, answered))
        if asker in ("human", "user") and answerer not in ("human", "user", "system"):
            return _parse_text(asked["value"]), _parse_text(answered["value"])
    return "", ""
