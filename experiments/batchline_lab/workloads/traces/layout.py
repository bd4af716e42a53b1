"""Turns one record of a trace into a request."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from batchline_lab.workloads.traces.formats import (
    EXPECTED,
    field_of,
    is_header,
    normalise,
    recognise,
)
from batchline_lab.workloads.traces.source import TraceError
from batchline_lab.workloads.traces.times import TraceClock
from batchline_lab.workloads.traces.values import parse_count, parse_ids, parse_text

Parsed = TypeVar("Parsed")
ASKERS = ("human", "user")


class TraceRequest(NamedTuple):
    time: float | None  # seconds, from any origin
    input_len: int
    output_len: int | None  # None where the trace does not say
    hashes: tuple[int, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    reply: str | None = None  # its token count is the output length


class Column(NamedTuple):
    name: str  # as the file spells it
    position: int


class Layout:
    """Which column holds what."""

    def __init__(
        self,
        path: Path,
        line: int,
        names: Sequence[str],
        time_unit: str | None,
        delimiter: str = ",",
    ) -> None:
        self._path = path
        self._delimiter = delimiter
        self._columns = _find_columns(path, line, names)
        self.format = recognise(names)
        self._clock = TraceClock(time_unit or self.format.time_unit, delimiter)

    def continue_from(self, first: "Layout", line: int) -> None:
        """A later JSON record may order its keys otherwise, or leave out the output length."""
        for field, column in (first._columns | self._columns).items():
            in_both = field in first._columns and field in self._columns
            if not in_both and field != "output":
                cause = "some records have this and others do not"
                raise TraceError(self._path, cause, line, column.name)
        self._clock = first._clock

    def read(self, values: Sequence[object], line: int) -> TraceRequest:
        time = self._parse("time", self._clock.seconds, values, line)
        input_len = self._parse("input", self._parse_count, values, line)
        output_len = self._parse("output", self._parse_count, values, line)
        hashes = self._parse("hashes", parse_ids, values, line)
        prompt = self._parse("prompt", _parse_prompt, values, line)
        reply = None
        if exchange := self._parse("conversation", _first_exchange, values, line):
            prompt, reply = exchange
        return TraceRequest(
            time=time,
            input_len=input_len or 0,
            output_len=output_len,
            hashes=hashes or (),
            prompt=prompt,
            reply=reply,
        )

    def _parse(
        self, field: str, parse: Callable[[object], Parsed], values: Sequence[object], line: int
    ) -> Parsed | None:
        column = self._columns.get(field)
        if column is None:
            return None
        try:
            return parse(values[column.position])
        except (ValueError, RecursionError) as error:
            raise TraceError(self._path, str(error), line, column.name) from None

    def _parse_count(self, value: object) -> int:
        return parse_count(value, self._delimiter)


def _find_columns(path: Path, line: int, names: Sequence[str]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for position, name in enumerate(names):
        field = field_of(name)
        if field is None:
            continue
        if field in columns:
            cause = f"ambiguous: it means the same as {columns[field].name!r}"
            raise TraceError(path, cause, line, name)
        columns[field] = Column(name, position)
    if not is_header(names):
        found = sorted(set(map(normalise, names)))
        raise TraceError(path, f"{EXPECTED}; found {found[:12]}", line)
    return columns


def _parse_prompt(value: object) -> str | tuple[int, ...]:
    return parse_ids(value) if isinstance(value, list) else parse_text(value)


def _first_exchange(turns: object) -> tuple[str, str]:
    """The first human turn and the reply to it. Without such a pair, the request has failed."""
    if not isinstance(turns, list) or not all(map(_is_turn, turns)):
        raise ValueError("expected a list of turns, each with `from` and `value`")
    for asked, answered in pairwise(turns):
        asker = normalise(str(asked["from"]))
        answerer = normalise(str(answered["from"]))
        if asker in ASKERS and answerer not in (*ASKERS, "system"):
            return parse_text(asked["value"]), parse_text(answered["value"])
    return "", ""


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and "from" in turn and "value" in turn
