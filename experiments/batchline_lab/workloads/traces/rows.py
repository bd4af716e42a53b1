"""Streams a trace file's rows, from CSV, JSONL or a JSON list, however the file was saved."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from batchline.checks import SettingError
from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces.names import EXPECTED, is_enough, meaning_of, normalise

MAX_CHARACTERS = 2**30  # read from one file, after decompression
MAX_RECORD_CHARACTERS = 2**24  # in one line of a CSV, or one JSON record
MIN_LINE_COST = 128  # of MAX_CHARACTERS, so that a flood of empty lines ends quickly too
MAX_QUOTED_CHARACTERS = 200
TOO_LARGE = "at most 1 GiB and 8 million lines are read; set workload.num_requests to take a slice"
GZIP_SIGNATURE = b"\x1f\x8b"
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "a workbook",
}
COMMENT_OPENINGS = ("#", "//")

Row = tuple[int, tuple[str, ...], Sequence[object]]  # its first line, its columns' names, its cells

DELIMITERS = ",;\t|"
BLANKS = " \t\x1a\xa0"
MAX_TITLE_LINES = 30
MAX_OPENING_LINES = 1000  # with comments and empty lines
MAX_HEADER_CHARACTERS = 2**16
MAX_NAME_CHARACTERS = 100
NUMBER_OR_DATE = re.compile(r"\d[\d\s.,:/TZ+-]*")

PART_CHARACTERS = 2**16
MAX_NESTING = 2
MAX_NESTED_KEYS = 64  # a larger object is data, such as a count for each word
# JSON begins a line within the first few, after any title. "[draft] trace" is a title.
JSON_START = re.compile(r'(?:\A|(?<=[\r\n]))[ \t]*(\{\s*"|\[\s*(\{|\]|\Z))')
# Passing over these also reads files that were joined, and a list with a comma too many.
GAP = re.compile(r"[\s,\[\]\ufeff]*")
# `vllm bench serve --save-detailed` writes one object, with a list for each column.
VLLM_LISTS = {"input_lens": "input_len", "output_lens": "output_len", "start_times": "start_s"}


class TraceError(SettingError):
    """Refuses a trace. The message may be shared, so the file's content goes in a note."""

    def __init__(self, cause: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
        self.column = column

    def quoting(self, what: str, content: object) -> "TraceError":
        self.add_note(f"{what}: {repr(content)[:MAX_QUOTED_CHARACTERS]}")
        return self

    def locate(self, path: Path) -> None:
        """Put the place in front of the message, and drop any earlier error, which may quote."""
        line = f", line {self.line}" if self.line else ""
        column = f", column {self.column}" if self.column else ""
        self.args = (f"workload.path={path}{line}{column}: {self}",)
        self.__context__ = None


class Source:
    def __init__(self, text: io.TextIOBase, opening: str) -> None:
        self.opening = opening  # the first characters, which have not been consumed
        self.delimiter = ","  # a CSV's, once its header is found
        self._text = text
        self._characters = 0

    def lines(self) -> Iterator[str]:
        number = 1
        while line := self._text.readline(MAX_RECORD_CHARACTERS):
            if len(line) == MAX_RECORD_CHARACTERS:
                cause = f"a line may hold at most {MAX_RECORD_CHARACTERS:,} characters"
                raise TraceError(cause, number)
            self._count(max(len(line), MIN_LINE_COST))
            yield line
            number += 1

    def read(self, characters: int) -> str:
        part = self._text.read(characters)
        self._count(len(part) + MIN_LINE_COST * part.count("\n\n"))
        return part

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise TraceError(TOO_LARGE)


@contextmanager
def open_source(path: Path, whole: bool) -> Iterator[Source]:
    """Open a trace as text. Invalid bytes become lone surrogates, which matter only in a prompt."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if whole and path.stat().st_size > MAX_CHARACTERS:
                raise TraceError(TOO_LARGE)
            if file.peek(2).startswith(GZIP_SIGNATURE):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = file.read(4096)
            file.seek(0)
            if kind := NOT_TEXT.get(head[:4]):
                raise TraceError(f"this is {kind}; save it as CSV or JSONL")
            encoding = json.detect_encoding(head)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            yield Source(text, opening=head.decode(encoding, "ignore"))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or cut off"
        raise TraceError(f"cannot be read: {cause}") from None


class Header(NamedTuple):
    line: int
    delimiter: str
    names: tuple[str, ...]
    numeric: list[int]  # the positions of its times and lengths
    merit: tuple[int, ...]  # a title may resemble a header, and the greater merit decides

    def has_numbers(self, line: str) -> bool:
        """Return whether the line has a number under each of this header's times and lengths."""
        cells = _cells(line, self.delimiter) + ("",) * len(self.names)
        is_number = [NUMBER_OR_DATE.fullmatch(cells[position]) for position in self.numeric]
        return bool(is_number) and all(is_number)


def as_header(line: str, number: int, mapping: ColumnNames) -> Header | None:
    """Read a line as a header, if it is one, with the delimiter that gives the most columns."""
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
    """Yield every row but the empty ones, and the headers that repeat where files were joined."""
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
    """Yield each JSON object, with the line that it begins on."""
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
            remaining = MAX_RECORD_CHARACTERS - len(text)
            if part := source.read(min(remaining, max(len(text), PART_CHARACTERS))):
                text += part
                continue
            if not text:
                break
            cause = getattr(error, "msg", "too long a number, or too deep a nesting")
            if not remaining:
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
