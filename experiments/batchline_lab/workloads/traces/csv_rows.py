"""Streams a CSV's rows, from the header below any titles."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces.names import EXPECTED, is_enough, meaning_of, normalise
from batchline_lab.workloads.traces.source import (
    COMMENT_OPENINGS,
    MAX_RECORD_CHARACTERS,
    Row,
    Source,
    TraceError,
)

DELIMITERS = ",;\t|"
BLANKS = " \t\x1a\xa0"
MAX_TITLE_LINES = 30
MAX_OPENING_LINES = 1000  # with comments and empty lines
MAX_HEADER_CHARACTERS = 2**16
MAX_NAME_CHARACTERS = 100
NUMBER_OR_DATE = re.compile(r"\d[\d\s.,:/TZ+-]*")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: tuple[str, ...]
    numeric: list[int]  # the positions of its times and lengths
    merit: tuple[int, ...]  # a title may resemble a header, and the greater merit decides

    def has_numbers(self, line: str) -> bool:
        """Whether the line has a number under each of this header's times and lengths."""
        cells = _cells(line, self.delimiter) + ("",) * len(self.names)
        is_number = [NUMBER_OR_DATE.fullmatch(cells[position]) for position in self.numeric]
        return bool(is_number) and all(is_number)


def as_header(line: str, number: int, mapping: ColumnNames) -> Header | None:
    """Split at whichever delimiter gives a header with the most columns."""
    headers = []
    for delimiter in DELIMITERS:
        names = _cells(line, delimiter)
        meanings = [meaning_of(name, place, mapping) for place, name in enumerate(names, start=1)]
        fields = [meaning.field if meaning else "" for meaning in meanings]
        if not is_enough(fields, mapping):
            continue
        numeric = [at for at, field in enumerate(fields) if field.endswith(("time", "_len"))]
        merit = (
            not line.startswith(COMMENT_OPENINGS),
            len(set(fields) - {""}),
            not any(map(NUMBER_OR_DATE.fullmatch, names)),
            ", " not in line,
        )
        headers.append(Header(number, delimiter, names, numeric, merit))
    return max(headers, key=lambda header: len(header.names), default=None)


def read_csv_rows(source: Source, mapping: ColumnNames, remarks: list[str]) -> Iterator[Row]:
    """Every row but the empty ones, and the headers that repeat where files were joined."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header, lines = _find_header(source.lines(), mapping)
    if header.line > 1:
        remarks.append(f"The lines above the header, which is line {header.line}, were skipped.")
    source.delimiter = header.delimiter
    names = header.names
    known = {"", *map(normalise, names)}
    probe = header.numeric[0] if header.numeric else 0
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    last_line = header.line
    is_ragged = False
    try:
        for cells in reader:
            line = last_line + 1
            last_line = header.line + reader.line_num
            if len(cells) == len(names) > probe and cells[probe][:1].isdigit():  # as most rows do
                yield line, names, cells
            elif not "".join(cells).strip(BLANKS):
                continue
            elif _repeats_the_header(cells, known):
                if names is header.names:
                    remarks.append(f"Line {line:,} is the first that repeats the header.")
                names = _trimmed(cells)
            elif "".join(cells[len(names) :]).strip(BLANKS):
                cause = f"the row goes on past the header's {len(names)} columns"
                raise TraceError(cause, line).quoting("The row", cells)
            else:
                if len(cells) < len(names) and not is_ragged:
                    remarks.append(f"Line {line:,} is the first with fewer cells than the header.")
                    is_ragged = True
                yield line, names, ([*cells, *[None] * len(names)])
    except csv.Error as error:
        raise TraceError(f"broken CSV: {error}", last_line + 1) from None


def _find_header(lines: Iterator[str], mapping: ColumnNames) -> tuple[Header, Iterator[str]]:
    seen: list[str] = []
    best: Header | None = None
    titles = 0
    for line in lines:
        seen.append(line)
        # After an open quote, the next lines may be inside a prompt.
        if best and (best.has_numbers(line) or line.count('"') % 2):
            break
        header = as_header(line, len(seen), mapping)
        if header and (best is None or header.merit > best.merit):
            best = header
        titles += bool(line.strip()) and not line.startswith(COMMENT_OPENINGS)
        if titles == MAX_TITLE_LINES or len(seen) == MAX_OPENING_LINES:
            break
    filled = [line.strip() for line in seen if line.strip()]
    if not filled:
        raise TraceError("it is empty")
    if best is None:
        stated = [f" workload.columns.{key}={name}" for key, name in mapping.stated().items()]
        cause = f"no header{' with' if stated else ''}{''.join(stated)}: {EXPECTED}"
        raise TraceError(cause).quoting("The file begins", filled[:3])
    for number, line in enumerate(seen[: best.line - 1], start=1):
        if best.has_numbers(line) and len(_cells(line, best.delimiter)) == len(best.names):
            cause = f"a row stands above the header, which is line {best.line}"
            raise TraceError(cause, number).quoting("The row", line)
    return best, chain(seen[best.line :], lines)


def _cells(line: str, delimiter: str) -> tuple[str, ...]:
    reader = csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return _trimmed(next(reader, []))


def _trimmed(cells: list[str]) -> tuple[str, ...]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _repeats_the_header(cells: list[str], known: set[str]) -> bool:
    names = {normalise(cell[:MAX_NAME_CHARACTERS]) for cell in cells} - {""}
    return names <= known and len(names) >= min(2, len(known) - 1)
