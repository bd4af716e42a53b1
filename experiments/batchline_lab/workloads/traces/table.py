"""Gathers rows into columns, so that each column is read whole and by one rule."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from batchline_lab.workloads.settings import MAX_REQUESTS, ColumnNames
from batchline_lab.workloads.traces.names import (
    EXPECTED,
    Meaning,
    Rank,
    is_enough,
    meaning_of,
    normalise,
)
from batchline_lab.workloads.traces.rows import Row, TraceError

Parsed = TypeVar("Parsed")
ABSENT = ...  # the cell of a JSON record that lacks the key
BLANK = (ABSENT, None, "")
SAMPLED_ROWS = 20
MAX_COLUMNS = 1000  # JSON records may keep bringing new keys, and unknown ones are then passed over
MAX_KNOWN_COLUMNS = 50
MAX_LAYOUTS = 4096  # orders of keys that are remembered at once


@dataclasses.dataclass(eq=False)
class Column:
    number: int  # from 1; in JSON, keys count as they first appear
    name: str
    meaning: Meaning | None
    lines: list[int]  # of all rows
    cells: list[object]  # of all rows, if it has a meaning
    samples: list[object]  # its first cells

    @property
    def is_stated(self) -> bool:
        return self.meaning is not None and self.meaning.rank == Rank.STATED

    def error(self, cause: str, row: int | None = None) -> TraceError:
        line = None if row is None else self.lines[row]
        error = TraceError(cause, line, self.number).quoting(f"Column {self.number}", self.name)
        if row is not None and self.cells[row] is not ABSENT:
            error.quoting("Its cell", self.cells[row])
        return error

    def bad_cell(self, cause: str, row: int) -> TraceError:
        if row == 0 and self.meaning and self.meaning.field in ColumnNames.model_fields:
            cause += f" (workload.columns.{self.meaning.field} names another column, or none)"
        return self.error(cause, row)

    def parse(self, parse_cell: Callable[[object], Parsed]) -> list[Parsed]:
        """Parse every cell. A ValueError from `parse_cell` refuses the trace at that line."""
        parsed = []
        try:
            for cell in self.cells:
                parsed.append(parse_cell(cell))
        except ValueError as error:
            raise self.bad_cell(str(error), row=len(parsed)) from None
        return parsed

    def require(self, values: Sequence[object], excused: Callable[[int], bool]) -> None:
        """Refuse the first row that has no value and no excuse."""
        if None not in values:
            return
        for row, value in enumerate(values):
            if value is None and not excused(row):
                raise self.bad_cell("the value is missing", row)


class Table:
    def __init__(self, rows: Iterable[Row], mapping: ColumnNames) -> None:
        self.lines: list[int] = []
        self.last_row: Sequence[object] = ()
        self._mapping = mapping
        self._columns: dict[tuple[str, int], Column] = {}
        self._known: list[Column] = []
        self._gather(rows)

    @property
    def columns(self) -> list[Column]:
        return list(self._columns.values())

    def _gather(self, rows: Iterable[Row]) -> None:
        lines = self.lines
        layouts: dict[tuple[str, ...], list[tuple[list[object], int | None]]] = {}
        for line, names, cells in rows:
            layout = layouts.get(names)
            if layout is None or len(lines) < SAMPLED_ROWS:
                known_before = len(self._known)
                positions = self._meet(line, names, cells)
                if len(self._known) > known_before or len(layouts) == MAX_LAYOUTS:
                    layouts.clear()
                layout = [(column.cells, positions.get(column)) for column in self._known]
                layouts[names] = layout
            if len(lines) == MAX_REQUESTS:
                cause = f"at most {MAX_REQUESTS:,} requests are read; set workload.num_requests"
                raise TraceError(cause, line)
            for gathered, position in layout:
                gathered.append(ABSENT if position is None else cells[position])
            lines.append(line)
            self.last_row = cells

    def _meet(self, line: int, names: Sequence[str], cells: Sequence[object]) -> dict[Column, int]:
        """Add a row's new columns, and return the position of each of its columns."""
        positions = {}
        repeats: Counter[str] = Counter()
        for position, name in enumerate(names):
            spelling = normalise(name)
            key = (spelling, repeats[spelling])
            repeats[spelling] += 1
            if column := self._columns.get(key) or self._add(key, name):
                positions[column] = position
                if len(column.samples) < SAMPLED_ROWS:
                    column.samples.append(cells[position])
        if len(self._known) > MAX_KNOWN_COLUMNS:
            raise TraceError(f"over {MAX_KNOWN_COLUMNS} columns have the names of fields", line)
        fields = [column.meaning.field for column in self._known if column.meaning]
        if not is_enough(fields, self._mapping):
            raise TraceError(EXPECTED, line).quoting("The keys", names)
        return positions

    def _add(self, key: tuple[str, int], name: str) -> Column | None:
        number = len(self._columns) + 1
        meaning = meaning_of(name, number, self._mapping)
        if meaning is None and number > MAX_COLUMNS:
            return None
        column = Column(number, name, meaning, self.lines, cells=[], samples=[])
        self._columns[key] = column
        if meaning:
            column.cells += [ABSENT] * len(self.lines)
            self._known.append(column)
        return column
