"""Streams the records of a CSV, a JSONL file or a JSON list, each with its layout and line number."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from batchline_lab.workloads.traces.formats import EXPECTED, Layout, is_header
from batchline_lab.workloads.traces.source import MAX_RECORD_CHARACTERS, Source, TraceError

Records = Iterator[tuple[Layout, Any, int]]
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 30
# JSON begins a line within the first few, after any title. A title such as "[draft] trace" is not JSON.
JSON_START = re.compile(r'^[ \t]*(\{\s*"|\[\s*(\{|\]|\Z))', re.MULTILINE)
BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")


def read_records(source: Source, time_unit: str | None) -> Records:
    start = JSON_START.search(source.opening)
    before = source.opening[: start.start()].splitlines() if start else []
    if start and not any(_split_header(line) for line in before):
        return _json_records(source, time_unit, len(before))
    return _csv_records(source, time_unit)


def _split_header(line: str) -> tuple[str, list[str]] | None:
    splits = [
        (mark, next(csv.reader([line[:65536]], delimiter=mark, skipinitialspace=True), []))
        for mark in DELIMITERS
    ]
    headers = [
        (mark, [name.strip() for name in names]) for mark, names in splits if is_header(names)
    ]
    return max(headers, key=lambda header: len(header[1]), default=None)


def _csv_records(source: Source, time_unit: str | None) -> Records:
    lines, opening = source.lines(), ""
    for header_line, line in enumerate(islice(lines, MAX_TITLE_LINES), 1):
        opening = opening or line.strip()
        if header := _split_header(line):
            delimiter, names = header
            layout = Layout(
                source.path,
                header_line,
                zip(names, range(len(names)), strict=True),
                time_unit,
                delimiter,
            )
            break
    else:
        raise TraceError(
            source.path,
            f"no header: {EXPECTED}; found {opening[:80]!r}" if opening else "it is empty",
            1,
        )

    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = max(index for index, name in enumerate(names) if name) + 1
    try:
        for cells in reader:
            line_number = header_line + reader.line_num
            if not "".join(cells).strip(" \t\x1a\xa0") or (
                cells[-1] == names[-1] and is_header(cells)
            ):
                continue  # an empty row, or the header again where files were joined
            if len(cells) < width:
                raise TraceError(
                    source.path, "the row ends before this column", line_number, names[len(cells)]
                )
            if len(cells) > width and "".join(cells[width:]).strip():
                raise TraceError(
                    source.path,
                    f"the row goes on past the header's {width} columns",
                    line_number,
                    names[width - 1],
                )
            yield layout, cells, line_number
    except csv.Error as error:
        raise TraceError(
            source.path, f"broken CSV: {error}", header_line + reader.line_num
        ) from None


def _json_records(source: Source, time_unit: str | None, title_lines: int) -> Records:
    layouts: dict[tuple[str, ...], Layout] = {}
    first: Layout | None = None
    for record, line in _json_objects(source, title_lines):
        if (keys := tuple(record)) not in layouts:
            layout = Layout(source.path, line, zip(keys, keys, strict=True), time_unit)
            first = first or layout
            for field in (first.columns.keys() ^ layout.columns.keys()) - {"output"}:
                name = (first.columns | layout.columns)[field][0]
                raise TraceError(
                    source.path, "some records have this and others do not", line, name
                )
            layout.clock = first.clock
            layouts[keys] = layout
        yield layouts[keys], record, line


def _json_objects(source: Source, title_lines: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Objects one to a line, or in a list, holding no more than the current one in memory."""
    decoder, buffer, line = json.JSONDecoder(), source.read(2**16), 1
    title = re.match(rf"\s*(?:.*\n){{{title_lines}}}", buffer)
    at, counted = title.end() if title else 0, 0
    is_list, closed = buffer[at:].lstrip().startswith("["), False
    while True:
        gap = BETWEEN_RECORDS.match(buffer, at)
        assert gap is not None
        at, closed = gap.end(), closed or "]" in gap.group()
        line, counted = line + buffer.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            # The record may only be cut off by the end of the buffer.
            if len(buffer) - at < MAX_RECORD_CHARACTERS and (
                more := source.read(max(2**16, len(buffer) - at))
            ):
                buffer, at, counted = buffer[at:] + more, 0, 0
                continue
            if at < len(buffer):
                too_long = f" or over {MAX_RECORD_CHARACTERS:,} characters" * (
                    len(buffer) - at >= MAX_RECORD_CHARACTERS
                )
                raise TraceError(
                    source.path, f"broken JSON{too_long}: {getattr(error, 'msg', error)}", line
                ) from None
            if is_list and not closed:
                raise TraceError(source.path, "broken JSON: the list is cut off", line) from None
            return
        if not isinstance(record, dict):
            raise TraceError(
                source.path, f"expected a JSON object, found {str(record)[:40]!r}", line
            )
        yield record, line
