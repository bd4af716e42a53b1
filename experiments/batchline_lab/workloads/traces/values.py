"""Counts and times as people and spreadsheets write them. What could mean two things is refused."""

import json
import math
import re
from datetime import datetime
from typing import Any

from batchline_lab.sweep.settings import MAX_TOKENS

SPACED_THOUSANDS = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")
ONE_SEPARATOR_THEN_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}((\.\d{3})+,\d*|(\.\d{3}){2,})")
DATE_AND_TIME = re.compile(
    r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})[ T,]+(\d{1,2}):(\d\d):(\d\d)([.,]\d+)? *([AP]M)? *(Z|UTC|[+-][\d:]+)?",
    re.I,
)


def parse_number(value: Any, delimiter: str = ",") -> float:
    """A file with semicolons has decimal commas; one with commas has decimal points."""
    if isinstance(value, str):
        text = SPACED_THOUSANDS.sub("", value.strip())
        if (
            delimiter not in ",;"
            and "," in text
            and ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(text)
        ):
            raise ValueError(
                f"{value!r} is ambiguous: write it without a thousands separator, or with a point"
            )
        if POINT_THOUSANDS.fullmatch(text):
            text = text.replace(".", "")
        elif COMMA_THOUSANDS.fullmatch(text) and (
            delimiter != ";" or not ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(text)
        ):
            text = text.replace(",", "")
        try:
            number = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            number = math.nan
    else:
        number = float(value) if type(value) in (int, float) and abs(value) < 1e300 else math.nan
    if not math.isfinite(number):
        raise ValueError(
            "the value is missing"
            if value in ("", None)
            else f"{str(value)[:40]!r} is not a number"
        )
    return number


def parse_count(value: Any, delimiter: str = ",") -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 8:
        return int(value)
    if isinstance(value, str) and ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(text := value.strip()):
        if "," in text and (delimiter == "," or not text.endswith("000")):
            return int(text.replace(",", ""))
        if delimiter == ";" and not text.endswith("000"):
            return int(text.replace(".", ""))
        raise ValueError(f"{value!r} is ambiguous: write a token count with digits only")
    number = parse_number(value, delimiter)
    if not (number.is_integer() and 0 <= number <= MAX_TOKENS):
        raise ValueError(f"{value!r} is not a whole number of tokens from 0 to {MAX_TOKENS:,}")
    return int(number)


def parse_ids(value: Any) -> tuple[int, ...]:
    """A list of ids; in a CSV, the list as JSON."""
    ids = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not isinstance(ids, list) or not all(
        type(x) is int or re.fullmatch(r"-?\d+(\.0)?", str(x)) for x in ids
    ):
        raise ValueError(f"{str(value)[:40]!r} is not a list of integers")
    return tuple(x if type(x) is int else int(str(x).removesuffix(".0")) for x in ids)


def is_date(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def parse_date(value: str) -> datetime:
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        match = DATE_AND_TIME.fullmatch(value.strip())
    if match is None:
        raise ValueError(
            f"{value[:40]!r} is not a date and time with seconds, such as 2023-11-16 18:15:46.68"
        )
    first, separator, second, third, hours, minutes, seconds, fraction, half, zone = match.groups()
    if len(first) == 4:
        year, month, day = first, second, third
    elif separator == "." or int(first) > 12 or int(first) == int(second):
        day, month, year = first, second, third
    elif int(second) > 12:
        month, day, year = first, second, third
    else:
        raise ValueError(f"{value!r} is ambiguous: write dates as year-month-day")
    hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
    date = f"{int(year) + 2000 * (len(year) == 2):04}-{int(month):02}-{int(day):02}"
    offset = (zone or "").upper().replace("UTC", "Z")
    return datetime.fromisoformat(f"{date}T{hour:02}:{minutes}:{seconds}{fraction or ''}{offset}")
