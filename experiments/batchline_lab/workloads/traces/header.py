"""Finds a CSV's header below any titles and comments, which may themselves resemble one."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces.columns import EXPECTED, fields_in, is_enough, override
from batchline_lab.workloads.traces.names import Field, normalise
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.source import TraceError

DELIMITERS = ",;\t|"
COMMENT_OPENINGS = ("#", "//")
MAX_TITLE_LINES = 30
MAX_OPENING_LINES = 1000  # with comments and empty lines
MAX_HEADER_CHARACTERS = 2**16
NUMBER_OR_DATE = re.compile(r"\d[\d\s.,:/TZ+-]*")


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    fields: set[Field]


def as_header(line: str, mapping: ColumnNames) -> Header | None:
    """Split at whichever delimiter gives a header with the most columns."""
    headers = [header for header in _splits(line, mapping) if is_enough(header.fields, mapping)]
    return max(headers, key=lambda header: len(header.names), default=None)


def find_header(lines: Iterator[str], reading: Reading) -> tuple[Header, int, Iterator[str]]:
    """With its line's number, and the lines below it."""
    seen: list[str] = []
    best: Header | None = None
    number = 0
    titles = 0
    for line in lines:
        seen.append(line)
        if best and _begins_the_rows(line, best):
            break
        header = as_header(line, reading.mapping)
        if header and (best is None or _displaces(header, best, seen[number - 1])):
            best = header
            number = len(seen)
        titles += bool(line.strip()) and not _is_comment(line)
        if titles == MAX_TITLE_LINES or len(seen) == MAX_OPENING_LINES:
            break
    if best is None:
        raise _no_header(seen, reading)
    for above, line in enumerate(seen[: number - 1], start=1):
        if line.strip():
            reading.skip("line above the header", above)
    return best, number, chain(seen[number:], lines)


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _splits(line: str, mapping: ColumnNames) -> Iterator[Header]:
    for delimiter in DELIMITERS:
        names = _cells(line, delimiter)
        yield Header(delimiter, names, fields_in(names, mapping))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(COMMENT_OPENINGS)


def _begins_the_rows(line: str, header: Header) -> bool:
    if line.count('"') % 2:  # the next lines may be inside a prompt
        return True
    has_numbers = bool(header.fields & {"time", "input_len", "output_len"})
    cells = _cells(line, header.delimiter)
    return has_numbers and not _is_comment(line) and any(map(NUMBER_OR_DATE.fullmatch, cells))


def _displaces(later: Header, earlier: Header, earlier_line: str) -> bool:
    """`Prompt, March` and `input_len,128,output_len,64` are titles if a header follows."""
    if any(map(NUMBER_OR_DATE.fullmatch, later.names)):
        return False
    if _is_comment(earlier_line):
        return True
    if len(later.fields) != len(earlier.fields):
        return len(later.fields) > len(earlier.fields)
    if len(later.fields) > 1 or any(map(NUMBER_OR_DATE.fullmatch, earlier.names)):
        return True
    # Each names only a prompt, and the later one may be a row with the word `text` in a cell.
    names = list(map(normalise, later.names))
    if names == list(map(normalise, earlier.names)):
        return False
    is_wider = later.delimiter == earlier.delimiter and len(names) > len(earlier.names)
    is_prose = ", " in earlier_line
    return is_wider or (is_prose and (len(names) != len(earlier.names) or "prompt" in names))


def _no_header(lines: list[str], reading: Reading) -> TraceError:
    def likeness(numbered: tuple[int, str]) -> int:
        return max(len(header.fields) for header in _splits(numbered[1], reading.mapping))

    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if not filled:
        return TraceError(reading.path, "it is empty", line=1)
    number, line = max(filled, key=likeness)
    stated = [override(key, name) for key, name in reading.mapping.stated().items()]
    wanted = f" with {', '.join(stated)}" if stated else ""
    cause = f"no header{wanted}: {EXPECTED}; found {line.strip()[:200]!r}"
    return TraceError(reading.path, cause, number)
