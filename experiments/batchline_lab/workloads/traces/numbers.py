"""Reads a column of numbers by one rule for its decimal mark, and lists of ids."""

import math
import re
from functools import partial
from typing import NamedTuple

from batchline_lab.workloads.settings import MAX_TOKENS
from batchline_lab.workloads.traces.source import TraceError
from batchline_lab.workloads.traces.table import BLANK, Column

MARKS = {"point": ".", "comma": ","}
AMBIGUOUS_MARK = "ambiguous: decimals or thousands; set workload.decimal to point or comma"
# By decimal mark. Thousands come in threes, after the other mark, a space or an apostrophe.
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,\s'\u2019]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.\s'\u2019]\d{3})+(,\d*)?"),
}
LIST_AS_TEXT = re.compile(r"(?:tensor|array)\(\[([^\]]*)\][^)]*\)|[\[({](.*)[\])}]|(.*)", re.DOTALL)
BETWEEN_IDS = re.compile(r"[\s,;|'\"]+")
WHOLE_NUMBER = re.compile(r"-?\d{1,100}|\d{1,15}\.0")  # a longer float has lost digits


class Notation(NamedTuple):
    """What is known of a file's numbers, apart from the cells themselves."""

    delimiter: str
    decimal: str | None  # as the user set it


def read_numbers(column: Column, notation: Notation, whole: bool = False) -> list[float | None]:
    """Return the one reading that fits every cell. A blank cell gives None."""
    if notation.decimal:
        return column.parse(partial(parse_number, MARKS[notation.decimal], whole))
    text = "".join([cell for cell in column.cells if isinstance(cell, str)])
    readings = {}
    errors = []
    for mark in ".," if "." in text or "," in text else ".":
        try:
            readings[mark] = column.parse(partial(parse_number, mark, whole))
        except TraceError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line or 0)
    is_european = notation.delimiter == ";"
    has_commas = "," in text
    is_unclear = len(readings) == 2
    # A count of 1.200 may be an average, unless the file is European.
    if not is_unclear and ("." in readings or is_european or not (whole and "." in text)):
        return readings.popitem()[1]
    # The delimiter decides only what is plain in a file of its kind.
    if is_unclear and has_commas and notation.delimiter == ("," if whole else ";"):
        return readings["." if whole else ","]
    has_plain_points = not (whole or has_commas or is_european)
    if has_plain_points and (is_rising(readings["."]) or not is_rising(readings[","])):
        return readings["."]
    row = next(row for row, cell in enumerate(column.cells) if re.search("[.,]", str(cell)))
    raise column.error(AMBIGUOUS_MARK, row)


def is_rising(numbers: list[float | None]) -> bool:
    stated = [number for number in numbers if number is not None]
    return stated == sorted(stated)


def read_counts(column: Column, notation: Notation) -> list[int | None]:
    counts = read_numbers(column, notation, whole=True)
    for row, count in enumerate(counts):
        if count and not 0 <= count <= MAX_TOKENS:
            raise column.error(f"the value is not a whole number from 0 to {MAX_TOKENS:,}", row)
    return [None if count is None else int(count) for count in counts]


def parse_number(mark: str, whole: bool, cell: object) -> float | None:
    if isinstance(cell, str):
        if cell.isdecimal() and len(cell) < 20:
            return int(cell)
        if mark == "." and cell.replace(".", "", 1).isdecimal() and len(cell) < 20 and not whole:
            return float(cell)
        cell = cell.strip()
    if cell in BLANK:
        return None
    try:
        number = float(_plain(cell, mark) if isinstance(cell, str) else repr(cell))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        if re.fullmatch(r"[\d.,]+", str(cell)):
            raise ValueError("the value's decimal or thousands marks are unlike its column's")
        raise ValueError("the value is not a number")
    if whole and not number.is_integer():
        raise ValueError("the value is not a whole number")
    return number


def _plain(text: str, mark: str) -> str:
    if GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-\d{mark}]", "", text)
    elif "_" in text or (mark == "," and "." in text):  # float() would take these
        return ""
    return text.replace(mark, ".")


def parse_ids(cell: object) -> tuple[int, ...]:
    """A list of ids; as text, in the way that JSON, NumPy, PyTorch or SQL prints one, or bare."""
    ids = [] if cell in BLANK else cell
    if isinstance(ids, str) and (match := LIST_AS_TEXT.fullmatch(ids.strip())):
        ids = [item for item in BETWEEN_IDS.split("".join(match.groups(default=""))) if item]
    if isinstance(ids, list):
        if set(map(type, ids)) <= {int}:
            return tuple(ids)
        if all(WHOLE_NUMBER.fullmatch(str(item)) for item in ids):
            return tuple(int(str(item).removesuffix(".0")) for item in ids)
    raise ValueError("the value is not a list of integers")
