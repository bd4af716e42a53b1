"""Streams the objects of a JSONL file or a JSON list, holding one at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

import ijson

from batchline_lab.workloads.traces.source import MAX_RECORD_CHARACTERS, Source, TraceError

NumberedObjects = Iterator[tuple[int, dict[str, object]]]  # each with the line that it begins on

# Passing over these also reads files that were joined, and a list with a comma too many.
BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")
STRING = r'"[^"\\]*(?:\\.?[^"\\]*)*"?'  # closed, or cut off
UP_TO_A_BRACE = re.compile(r'(?:[^"}]+|' + STRING + r")+\}?|\}")
STRING_OR_NOT_FINITE = re.compile(f"({STRING})|NaN|-?Infinity")


def read_objects(source: Source, title_lines: int) -> NumberedObjects:
    parts = dropwhile(lambda numbered: numbered[1].isspace(), source.numbered_parts())
    lines = islice(parts, title_lines, None)
    for number, line in lines:
        text = line.strip()
        is_balanced = text.count("{") == text.count("}")
        if text.startswith("{") and line.endswith("\n") and text.endswith("}") and is_balanced:
            yield from _read_line(source.path, number, text)
        elif text:
            yield from _read_stream(source.path, chain([(number, line)], lines))


def _read_line(path: Path, number: int, text: str) -> NumberedObjects:
    """A line of JSONL is in memory already, and needs no streaming parser."""
    decoder = json.JSONDecoder()
    position = 0
    while position < len(text):
        _require_object(path, number, text[position : position + 40])
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _broken(path, number, error) from None
        yield number, record
        position = _end_of_gap(text, end)


def _read_stream(path: Path, lines: Iterator[tuple[int, str]]) -> NumberedObjects:
    """ijson reports no positions, so it is fed up to each brace that might end a record."""
    finished = ijson.sendable_list()
    # The C backends refuse integers past 64 bits, and alter or refuse a lone surrogate.
    backend = ijson.get_backend("python")
    parser = backend.items_coro(finished, "", multiple_values=True, use_float=True)
    characters = 0  # of the current record
    first_line = 0
    open_lists = 0
    try:
        for number, piece in _pieces(lines):
            if not characters:
                gap = piece[: _end_of_gap(piece, 0)]
                open_lists += gap.count("[") - gap.count("]")
                piece = piece.removeprefix(gap)
                if not piece:
                    continue
                first_line = number
                _require_object(path, number, piece[:40])
            characters += len(piece)
            if characters > MAX_RECORD_CHARACTERS:
                cause = f"broken JSON, or a record of over {MAX_RECORD_CHARACTERS:,} characters"
                raise TraceError(path, cause, first_line)
            try:
                parser.send(_as_strict_json(piece))
            except (ijson.JSONError, ValueError) as error:
                raise _broken(path, first_line, error) from None
            if finished:
                yield first_line, finished.pop()
                characters = 0
    finally:
        with suppress(ijson.JSONError):  # it objects to stopping early
            parser.close()
    if characters:
        raise TraceError(path, "broken JSON: the record is cut off", first_line)
    if open_lists > 0:
        raise TraceError(path, "broken JSON: the list is cut off", number)


def _pieces(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each begins outside any string, even where a long line comes in parts."""
    unfinished = ""
    for number, part in lines:
        text = unfinished + part
        unfinished = ""
        for match in UP_TO_A_BRACE.finditer(text):
            piece = match.group()
            may_go_on = match.end() == len(text) and not piece.endswith("\n")
            if may_go_on and len(piece) <= MAX_RECORD_CHARACTERS:
                unfinished = piece
            else:
                yield number, piece
    if unfinished:
        yield number, unfinished


def _as_strict_json(piece: str) -> bytes:
    if "NaN" in piece or "Infinity" in piece:  # Python writes these, and ijson refuses them
        piece = STRING_OR_NOT_FINITE.sub(lambda match: match[1] or "null", piece)
    return piece.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _end_of_gap(text: str, position: int) -> int:
    gap = BETWEEN_RECORDS.match(text, position)
    assert gap is not None
    return gap.end()


def _require_object(path: Path, line: int, opening: str) -> None:
    if not opening.startswith("{"):
        cause = f"broken JSON: expected a JSON object, found {opening.strip()!r}"
        raise TraceError(path, cause, line)


def _broken(path: Path, line: int, error: Exception) -> TraceError:
    # The parsers' own positions count from what they were fed, and would mislead.
    cause = re.sub(r" at \d+$", "", str(getattr(error, "msg", error)))
    return TraceError(path, f"broken JSON: {cause[:80]}", line)
