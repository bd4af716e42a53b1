"""A trace's times, as dates or numbers. What could mean two things is refused."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from batchline_lab.workloads.traces.values import ONE_SEPARATOR_THEN_THREE_DIGITS, parse_number

SECONDS_PER = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
EPOCH_UNITS = ("s", "ms", "us", "ns")
EARLIEST_EPOCH = 1e9  # seconds: 2001
LATEST_EPOCH = 2.5e9  # 2049
DAY = 86_400
LONGEST_SPAN = 3650 * DAY
LEAST_RISING = 10  # latencies do not rise so many times in a row
SET_THE_UNIT = "set workload.time_unit to s, ms, us or ns"
ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
A_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{1,4}[./]\d\d?[./]\d{2,4}[ T,]+\d|.{0,20}\d:\d\d:\d\d")
DATE_AND_TIME = re.compile(
    r"(?P<first>\d{1,4})(?P<separator>[./-])(?P<second>\d{1,2})(?P=separator)(?P<third>\d{1,4})"
    r"[ T,]+"
    r"(?P<hour>\d{1,2}):(?P<minutes_and_seconds>\d\d:\d\d([.,]\d+)?)"
    r" *(?P<half>[AP]M)?"
    r" *(?P<zone>Z|UTC|[+-][\d:]+)?",
    re.IGNORECASE,
)


class UnitClues(NamedTuple):
    asked: str | None  # by the user
    named: str | None  # in the column's name
    customary: str | None  # for the format or the name


class TraceClock:
    """Reads one file's times. Dates count from the first, which keeps their microseconds exact."""

    def __init__(self, clues: UnitClues, delimiter: str) -> None:
        self.understood = "dates"  # the unit, and how it is known
        self._clues = clues
        self._delimiter = delimiter
        self._origin: datetime | None = None
        self._unit: str | None = None
        self._first_number = 0.0
        self._is_assumed = False

    def seconds(self, value: object) -> float:
        if isinstance(value, str) and ":" in value:
            moment = _parse_date(value)
            if self._unit is not None:
                raise ValueError(f"{value!r} is a date, but earlier times are numbers")
            return self._since_origin(moment)
        number = parse_number(value, self._delimiter)
        if self._origin is not None:
            raise ValueError(f"{value!r} is a number, but earlier times are dates")
        if self._unit is None:
            self._unit = self._choose_unit(number, value)
            self._first_number = number
        if self._delimiter == ";" and self._unit in ("ms", "us", "ns"):
            _refuse_a_thousands_point(str(value).strip())
        if self._unit in ("us", "ns"):  # as seconds since 1970, a float would blur microseconds
            number -= self._first_number
        return number * SECONDS_PER[self._unit]

    def check_span(self, times: Sequence[float]) -> None:
        span = max(times) - min(times)
        if span > LONGEST_SPAN and not (self._clues.asked and self._unit):
            advice = f"; if neither, {SET_THE_UNIT}" if self._unit else ""
            raise ValueError(
                f"the times span {span / DAY / 365:,.0f} years: "
                f"some are in another unit, or stand for a missing time{advice}"
            )
        if self._is_assumed and span > DAY * max(1, len(times) - 1):
            raise ValueError(
                f"ambiguous: in {self._unit}, requests are over a day apart; {SET_THE_UNIT}"
            )

    def reads_like_arrivals(self, times: Sequence[float]) -> bool:
        if self._unit is None or _epoch_unit(self._first_number) == self._unit:
            return True
        is_rising = all(earlier <= later for earlier, later in pairwise(times))
        return is_rising and (self._first_number == 0 or len(times) >= LEAST_RISING)

    def _choose_unit(self, number: float, value: object) -> str:
        asked, named, customary = self._clues
        epoch = _epoch_unit(number)
        if epoch and ROUNDED_BY_A_SPREADSHEET.fullmatch(str(value).strip()):
            raise ValueError(f"{value!r} was rounded by a spreadsheet: export all its digits")
        if asked:
            self.understood = f"{asked}, as set"
            return asked
        if named and number * SECONDS_PER[named] < LATEST_EPOCH:
            self.understood = f"{named}, by its name"
            return named
        # A trace in ms that runs for two weeks also reaches 1e9.
        if epoch and not named and (epoch, customary) != ("s", "ms"):
            self.understood = f"{epoch} since 1970, by its size"
            return epoch
        if customary and not named and not epoch and number * SECONDS_PER[customary] < LATEST_EPOCH:
            self.understood = f"{customary}, assumed; workload.time_unit sets it"
            self._is_assumed = True
            return customary
        raise ValueError(f"the unit of {value!r} is ambiguous: {SET_THE_UNIT}")

    def _since_origin(self, moment: datetime) -> float:
        self._origin = self._origin or moment
        if (moment.tzinfo is None) != (self._origin.tzinfo is None):
            raise ValueError("ambiguous: some times have a zone and some do not")
        return (moment - self._origin).total_seconds()


def is_date(value: object) -> bool:
    return isinstance(value, str) and bool(A_DATE.match(value.lstrip()))


def looks_like_a_moment(value: object) -> bool:
    if isinstance(value, str) and len(value) > 40:
        return False
    try:
        return is_date(value) or _epoch_unit(parse_number(value)) is not None
    except ValueError:
        return False


def _refuse_a_thousands_point(text: str) -> None:
    if "." in text and ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(text):
        raise ValueError(f"{text!r} is ambiguous: write it without a thousands separator")


def _epoch_unit(number: float) -> str | None:
    """The unit in which it is a recent time since 1970. The units' ranges do not overlap."""
    for unit in EPOCH_UNITS:
        if EARLIEST_EPOCH <= number * SECONDS_PER[unit] < LATEST_EPOCH:
            return unit
    return None


def _parse_date(value: str) -> datetime:
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        match = DATE_AND_TIME.fullmatch(value.strip())
    if match is None:
        raise ValueError(
            f"{value[:40]!r} is not a date and time with seconds, such as 2023-11-16 18:15:46.68"
        )
    return datetime.fromisoformat(f"{_iso_date(match, value)}T{_iso_time(match)}")


def _iso_date(match: re.Match[str], value: str) -> str:
    first = int(match["first"])
    second = int(match["second"])
    if len(match["first"]) == 4:
        year, month, day = match.group("first", "second", "third")
    elif match["separator"] == "." or first > 12 or first == second:
        day, month, year = match.group("first", "second", "third")
    elif second > 12:
        month, day, year = match.group("first", "second", "third")
    else:
        raise ValueError(f"{value!r} is ambiguous: write dates as year-month-day")
    century = 2000 if len(year) == 2 else 0
    return f"{century + int(year):04}-{int(month):02}-{int(day):02}"


def _iso_time(match: re.Match[str]) -> str:
    hour = int(match["hour"])
    if match["half"]:
        hour %= 12
        if match["half"].upper() == "PM":
            hour += 12
    zone = (match["zone"] or "").upper().replace("UTC", "Z")
    return f"{hour:02}:{match['minutes_and_seconds']}{zone}"
