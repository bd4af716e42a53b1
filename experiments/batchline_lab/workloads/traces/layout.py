"""Turns one record of a trace into a request."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from batchline_lab.workloads.settings import NO_COLUMN
from batchline_lab.workloads.traces.columns import (
    ColumnError,
    choose_columns,
    override,
    refuse_what_may_be_missed,
    unused_columns,
)
from batchline_lab.workloads.traces.formats import customary_unit, recognise
from batchline_lab.workloads.traces.names import LIKELY, VAGUE, Field, normalise
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.source import TraceError
from batchline_lab.workloads.traces.times import TraceClock, UnitClues
from batchline_lab.workloads.traces.values import parse_count, parse_ids, parse_text

Parsed = TypeVar("Parsed")
ASKERS = ("human", "user")
LENGTHS: tuple[Field, ...] = ("input_len", "output_len")
NUMERIC: tuple[Field, ...] = ("time", *LENGTHS)


class TraceRequest(NamedTuple):
    time: float | None  # seconds, from any origin
    input_len: int
    output_len: int | None  # None where the trace does not say
    hashes: tuple[int, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    reply: str | None = None  # its token count is the output length


class Layout:
    """Which column holds what."""

    def __init__(
        self,
        reading: Reading,
        line: int,
        names: Sequence[str],
        delimiter: str = ",",
        first: "Layout | None" = None,
    ) -> None:
        self._reading = reading
        self._delimiter = delimiter
        self._has_read = False
        self.names = list(names)
        try:
            self.columns = choose_columns(names, reading.mapping)
        except ColumnError as error:
            raise TraceError(reading.path, str(error), line, error.column) from None
        self.format = recognise(names, has_prompts="prompt" in self.columns)
        self._clock: TraceClock = self._own_clock()
        if first is not None:
            self._continue_from(first, line)
        self._width = 1 + max(position for position, name in enumerate(names) if name)

        numeric = [self.columns[field].position for field in NUMERIC if field in self.columns]
        self.has_numbers = bool(numeric)
        self._has_only_numbers = len(numeric) == len(self.columns)
        self._first_number = min(numeric, default=len(names))
        # Where a summary row's label may stand. Without lengths there is nothing to sum up.
        lengths = [self.columns[field].position for field in LENGTHS if field in self.columns]
        others = [position for position in range(1, len(names)) if position not in lengths]
        self.label_positions = [0, *others] if lengths else []

    @property
    def time_unit(self) -> str:
        return self._clock.understood

    def has_a_number(self, cells: Sequence[str]) -> bool:
        """A quick test, which most requests pass, and no header or comment does."""
        if not self.has_numbers or len(cells) < self._width:
            return False
        return cells[self._first_number][:1].isdigit() and not cells[0].startswith("# ")

    def read(self, values: Sequence[object], line: int) -> TraceRequest:
        if len(values) != self._width:
            self._check_width(values, line)
        if not self._has_read:
            self._account_for_columns(values, line)
        time = self._parse("time", self._clock.seconds, values, line)
        input_len = self._parse("input_len", self._parse_count, values, line)
        output_len = self._parse("output_len", self._parse_count, values, line)
        if self._has_only_numbers:  # as the largest traces do
            return TraceRequest(time, input_len or 0, output_len)
        hashes = self._parse("hashes", parse_ids, values, line)
        prompt = self._parse("prompt", self._parse_prompt, values, line)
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

    def check_times(self, times: Sequence[float]) -> None:
        """Of all requests, in file order."""
        column = self.columns["time"]
        try:
            self._clock.check_span(times)
        except ValueError as error:
            raise TraceError(self._reading.path, str(error), column=column.name) from None
        if column.rank == VAGUE and not self._clock.reads_like_arrivals(times):
            cause = (
                f"ambiguous: it may hold latencies; set {override('time', column.name)} if it "
                f"holds arrival times, and else {override('time', NO_COLUMN)}"
            )
            raise TraceError(self._reading.path, cause, column=column.name)

    def _own_clock(self) -> TraceClock:
        column = self.columns.get("time")
        clues = UnitClues(
            asked=self._reading.time_unit,
            named=column.unit if column else None,
            customary=customary_unit(column.name, self.format) if column else None,
        )
        return TraceClock(clues, self._delimiter)

    def _continue_from(self, first: "Layout", line: int) -> None:
        """A later record may order its columns otherwise, or leave out the output length."""
        for field, column in (first.columns | self.columns).items():
            in_both = field in first.columns and field in self.columns
            if not in_both and field != "output_len":
                cause = "some records have this and others do not"
                raise TraceError(self._reading.path, cause, line, column.name)
        if "time" in self.columns and self.columns["time"].unit != first.columns["time"].unit:
            cause = f"earlier times are in {first.columns['time'].name!r}, in another unit"
            raise TraceError(self._reading.path, cause, line, self.columns["time"].name)
        self._clock = first._clock

    def _check_width(self, cells: Sequence[object], line: int) -> None:
        if len(cells) < self._width:
            cause = "the row ends before this column"
            raise TraceError(self._reading.path, cause, line, self.names[len(cells)])
        if "".join(map(str, cells[self._width :])).strip():
            cause = f"the row goes on past the header's {self._width} columns"
            raise TraceError(self._reading.path, cause, line, self.names[self._width - 1])

    def _account_for_columns(self, sample: Sequence[object], line: int) -> None:
        reading = self._reading
        unused = unused_columns(self.names, sample, self.columns)
        try:
            refuse_what_may_be_missed(unused, self.columns, reading.mapping)
        except ColumnError as error:
            raise TraceError(reading.path, str(error), line, error.column) from None
        reading.used.update({(field, column.name): None for field, column in self.columns.items()})
        reading.unused.update(dict.fromkeys(unused))
        self._has_read = True

    def _parse(
        self, field: Field, parse: Callable[[object], Parsed], values: Sequence[object], line: int
    ) -> Parsed | None:
        column = self.columns.get(field)
        if column is None:
            return None
        try:
            return parse(values[column.position])
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if column.rank >= LIKELY or field == "time":
                cause += f" (workload.columns.{field} names another column, or {NO_COLUMN})"
            raise TraceError(self._reading.path, cause, line, column.name) from None

    def _parse_count(self, value: object) -> int:
        return parse_count(value, self._delimiter)

    def _parse_prompt(self, value: object) -> str | tuple[int, ...]:
        if value is None and "input_len" in self.columns:
            return ""
        if isinstance(value, list) or self.columns["prompt"].holds_ids:
            return () if value == "" else parse_ids(value)
        return parse_text(value)


class TraceRecord(NamedTuple):
    layout: Layout
    values: Sequence[object]  # in the order of the layout's names
    line: int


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
