"""Streams the records of a JSONL file or a JSON list as rows, holding few at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice, zip_longest

from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces.csv_rows import as_header
from batchline_lab.workloads.traces.source import (
    COMMENT_OPENINGS,
    MAX_RECORD_CHARACTERS,
    Row,
    Source,
    TraceError,
)

PART_CHARACTERS = 2**16
MAX_NESTING = 2
MAX_NESTED_KEYS = 64  # a larger object is data, such as a count for each word
# JSON begins a line within the first few, after any title. "[draft] trace" is a title.
JSON_START = re.compile(r'(?:\A|(?<=[\r\n]))[ \t]*(\{\s*"|\[\s*(\{|\]|\Z))')
# Passing over these also reads files that were joined, and a list with a comma too many.
GAP = re.compile(r"[\s,\[\]\ufeff]*")
# `vllm bench serve --save-detailed` writes one object, with a list for each column.
VLLM_LISTS = {"input_lens": "input_len", "output_lens": "output_len", "start_times": "start_s"}


def json_titles(opening: str, mapping: ColumnNames) -> list[str] | None:
    """Return the lines above a file's JSON, or None if the file is a CSV."""
    start = JSON_START.search(opening)
    if start is None:
        return None
    titles = re.split(r"\r\n?|\n", opening[: start.start()])[:-1]
    for number, title in enumerate(titles, start=1):
        if title.startswith(COMMENT_OPENINGS):
            continue
        if title.startswith("{") or title.rstrip(", ").endswith("}"):
            raise TraceError("broken JSON: the record is malformed", number).quoting("It", title)
        if as_header(title, number, mapping):
            return None
    return titles


def read_json_rows(source: Source, titles: list[str], remarks: list[str]) -> Iterator[Row]:
    if "".join(titles).strip():
        remarks.append(f"The lines above line {len(titles) + 1} were skipped.")
    list(islice(source.lines(), len(titles)))
    for line, record in _objects(source, line=len(titles) + 1):
        if "input_lens" in record:
            lists = {VLLM_LISTS[key]: record[key] for key in VLLM_LISTS if key in record}
            columns = [value if isinstance(value, list) else [] for value in lists.values()]
            yield from ((line, tuple(lists), cells) for cells in zip_longest(*columns))
        elif record:
            flat = dict(_leaves(record)) if dict in map(type, record.values()) else record
            yield line, tuple(flat), list(flat.values())


def _objects(source: Source, line: int) -> Iterator[tuple[int, dict[str, object]]]:
    """Each comes with the line that it begins on."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    position = 0
    open_lists = 0
    while True:
        gap = GAP.match(text, position)
        assert gap is not None
        line += gap[0].count("\n")
        open_lists += gap[0].count("[") - gap[0].count("]")
        start = gap.end()
        if text[start : start + 1] not in ("{", ""):
            error = TraceError("broken JSON: expected a JSON object", line)
            raise error.quoting("Found", text[start:].partition("\n")[0])
        try:
            record, position = decode(text, start)
        except (ValueError, RecursionError) as error:
            # The record may only be incomplete. Doubling what is held keeps the work linear.
            text = text[start:]
            position = 0
            room = MAX_RECORD_CHARACTERS - len(text)
            if part := source.read(min(room, max(len(text), PART_CHARACTERS))):
                text += part
                continue
            if not text:
                break
            cause = getattr(error, "msg", "too long a number, or too deep a nesting")
            if not room:
                cause += f", or a record of over {MAX_RECORD_CHARACTERS:,} characters"
            raise TraceError(f"broken JSON: {cause}", line).quoting("It begins", text) from None
        yield line, record
        line += text.count("\n", start, position)
    if open_lists > 0:
        raise TraceError("broken JSON: the list is cut off", line)


def _leaves(record: dict[str, object], path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(path) < MAX_NESTING and len(value) <= MAX_NESTED_KEYS:
            yield from _leaves(value, (*path, key))
        else:
            yield ".".join((*path, key)), value
