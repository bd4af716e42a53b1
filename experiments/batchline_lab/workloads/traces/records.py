"""Streams the records of a CSV, a JSONL file or a JSON list, each with its layout and line."""

import csv
import re
from collections.abc import Iterator

from batchline_lab.workloads.traces.columns import NESTING, fields_in, is_enough
from batchline_lab.workloads.traces.header import COMMENT_OPENINGS, as_header, find_header
from batchline_lab.workloads.traces.json_objects import read_objects
from batchline_lab.workloads.traces.layout import Layout, TraceRecord
from batchline_lab.workloads.traces.names import normalise
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.source import MAX_RECORD_CHARACTERS, Source, TraceError

BLANKS = " \t\x1a\xa0"
MAX_NESTING = 2
MAX_NESTED_KEYS = 64  # a larger object is data, such as a count for each word
MAX_LAYOUTS = 4096  # kept at once
# JSON begins a line within the first few, after any title. "[draft] trace" is a title.
JSON_START = re.compile(r'^[ \t]*(\{\s*"|\[\s*(\{|\]|\Z))', re.MULTILINE)
RULE_OR_ROW_COUNT = re.compile(r"[-=+: ]{3,}|\(\d+ rows?\)")


def read_records(source: Source, reading: Reading) -> Iterator[TraceRecord]:
    if start := JSON_START.search(source.opening):
        title = source.opening[: start.start()].splitlines()
        uncommented = [line for line in title if not line.startswith(COMMENT_OPENINGS)]
        if not any(as_header(line, reading.mapping) for line in uncommented):
            return _json_records(source, reading, title_lines=len(title))
    return _csv_records(source, reading)


def _csv_records(source: Source, reading: Reading) -> Iterator[TraceRecord]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header, header_line, lines = find_header(source.lines(), reading)
    layout = Layout(reading, header_line, header.names, header.delimiter)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if layout.has_a_number(cells):
                yield TraceRecord(layout, cells, line)
            elif not "".join(cells).strip(BLANKS):
                continue
            elif _repeats(cells, layout.names):  # where files were joined
                reading.skip("repeated header", line)
            elif not layout.has_numbers:  # any text may be a prompt
                yield TraceRecord(layout, cells, line)
            elif _is_comment(cells, layout):
                reading.skip("comment", line)
            elif _is_another_header(cells, reading):
                reading.skip("repeated header", line)
                names = [cell.strip() for cell in cells]
                layout = Layout(reading, line, names, header.delimiter, first=layout)
            else:
                yield TraceRecord(layout, cells, line)
    except csv.Error as error:
        line = header_line + reader.line_num
        raise TraceError(source.path, f"broken CSV: {error}", line) from None


def _repeats(cells: list[str], names: list[str]) -> bool:
    pairs = zip(cells, names, strict=False)
    is_alike = all(normalise(cell[: len(name) + 8]) == normalise(name) for cell, name in pairs)
    return is_alike and any(map(normalise, cells)) and not any(names[len(cells) :])


def _is_comment(cells: list[str], layout: Layout) -> bool:
    if RULE_OR_ROW_COUNT.fullmatch("".join(cells)):
        return True
    prompt = layout.columns.get("prompt")
    may_be_a_prompt = prompt and prompt.position == 0 and len(cells) == len(layout.names)
    return cells[0].startswith(COMMENT_OPENINGS) and not may_be_a_prompt


def _is_another_header(cells: list[str], reading: Reading) -> bool:
    fields = fields_in(cells, reading.mapping)
    return len(fields) > 1 and is_enough(fields, reading.mapping)


def _json_records(source: Source, reading: Reading, title_lines: int) -> Iterator[TraceRecord]:
    for line in range(1, title_lines + 1):
        reading.skip("line above the records", line)
    layouts: dict[tuple[str, ...], Layout] = {}
    first: Layout | None = None
    for line, nested in read_objects(source, title_lines):
        record = dict(_leaves(nested)) if dict in map(type, nested.values()) else nested
        names = tuple(record)
        if names not in layouts:
            if len(layouts) == MAX_LAYOUTS:
                layouts.clear()
            layouts[names] = Layout(reading, line, names, first=first)
            first = first or layouts[names]
        yield TraceRecord(layouts[names], list(record.values()), line)


def _leaves(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    may_descend = prefix.count(NESTING) < MAX_NESTING
    for key, value in record.items():
        if may_descend and isinstance(value, dict) and len(value) <= MAX_NESTED_KEYS:
            yield from _leaves(value, prefix=f"{prefix}{key}{NESTING}")
        else:
            yield f"{prefix}{key}", value
