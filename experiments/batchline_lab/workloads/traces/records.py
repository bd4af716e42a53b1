"""Streams the records of a CSV, a JSONL file or a JSON list, each with its layout and line."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from batchline_lab.workloads.traces.formats import EXPECTED, is_header
from batchline_lab.workloads.traces.json_objects import read_objects
from batchline_lab.workloads.traces.layout import Layout
from batchline_lab.workloads.traces.source import MAX_RECORD_CHARACTERS, Source, TraceError

DELIMITERS = ",;\t|"
BLANKS = " \t\x1a\xa0"
MAX_TITLE_LINES = 30
MAX_HEADER_CHARACTERS = 2**16
# JSON begins a line within the first few, after any title. "[draft] trace" is a title.
JSON_START = re.compile(r'^[ \t]*(\{\s*"|\[\s*(\{|\]|\Z))', re.MULTILINE)


class TraceRecord(NamedTuple):
    layout: Layout
    values: Sequence[object]  # in the order of the layout's names
    line: int


class Header(NamedTuple):
    delimiter: str
    names: list[str]


def read_records(source: Source, time_unit: str | None) -> Iterator[TraceRecord]:
    if start := JSON_START.search(source.opening):
        title = source.opening[: start.start()].splitlines()
        if not any(_as_header(line) for line in title):
            return _json_records(source, time_unit, title_lines=len(title))
    return _csv_records(source, time_unit)


def _as_header(line: str) -> Header | None:
    """Split at whichever delimiter gives a header with the most columns."""
    headers = []
    for delimiter in DELIMITERS:
        reader = csv.reader(
            [line[:MAX_HEADER_CHARACTERS]],
            delimiter=delimiter,
            skipinitialspace=True,
        )
        names = [name.strip() for name in next(reader, [])]
        if is_header(names):
            headers.append(Header(delimiter, names))
    return max(headers, key=lambda header: len(header.names), default=None)


def _find_header(path: Path, lines: Iterator[str]) -> tuple[Header, int]:
    opening = ""
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES), start=1):
        if header := _as_header(line):
            return header, number
        opening = opening or line.strip()
    if not opening:
        raise TraceError(path, "it is empty", line=1)
    raise TraceError(path, f"no header: {EXPECTED}; found {opening[:80]!r}", line=1)


def _csv_records(source: Source, time_unit: str | None) -> Iterator[TraceRecord]:
    path = source.path
    lines = source.lines()
    (delimiter, names), header_line = _find_header(path, lines)
    layout = Layout(path, header_line, names, time_unit, delimiter)
    width = 1 + max(index for index, name in enumerate(names) if name)

    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if not "".join(cells).strip(BLANKS):
                continue
            if cells[-1] == names[-1] and is_header(cells):  # where files were joined
                continue
            if len(cells) < width:
                raise TraceError(path, "the row ends before this column", line, names[len(cells)])
            if "".join(cells[width:]).strip():
                cause = f"the row goes on past the header's {width} columns"
                raise TraceError(path, cause, line, names[width - 1])
            yield TraceRecord(layout, cells, line)
    except csv.Error as error:
        raise TraceError(path, f"broken CSV: {error}", header_line + reader.line_num) from None


def _json_records(source: Source, time_unit: str | None, title_lines: int) -> Iterator[TraceRecord]:
    layouts: dict[tuple[str, ...], Layout] = {}
    first: Layout | None = None
    for line, record in read_objects(source, title_lines):
        names = tuple(record)
        if names not in layouts:
            layout = Layout(source.path, line, names, time_unit)
            first = first or layout
            layout.continue_from(first, line)
            layouts[names] = layout
        yield TraceRecord(layouts[names], list(record.values()), line)
