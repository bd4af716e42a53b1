"""A trace's times, as dates or numbers. What could mean two things is refused."""

import re
from datetime import datetime

from batchline_lab.workloads.traces.values import parse_number

SECONDS_PER = {"s": 1.0, "ms": 1e-3}
DATE_AND_TIME = re.compile(
    r"(?P<first>\d{1,4})(?P<separator>[./-])(?P<second>\d{1,2})(?P=separator)(?P<third>\d{1,4})"
    r"[ T,]+"
    r"(?P<hour>\d{1,2}):(?P<minutes_and_seconds>\d\d:\d\d([.,]\d+)?)"
    r" *(?P<half>[AP]M)?"
    r" *(?P<zone>Z|UTC|[+-][\d:]+)?",
    re.IGNORECASE,
)


class TraceClock:
    """Reads one file's times. Dates count from the first, which keeps their microseconds exact."""

    def __init__(self, unit: str | None, delimiter: str) -> None:
        self._unit = unit
        self._delimiter = delimiter
        self._origin: datetime | None = None

    def seconds(self, value: object) -> float:
        if isinstance(value, str) and ":" in value:
            return self._since_origin(_parse_date(value))
        number = parse_number(value, self._delimiter)
        if self._origin is not None:
            raise ValueError(f"{value!r} is a number, but earlier times are dates")
        if self._unit is None:
            raise ValueError(
                f"the unit of {value!r} is ambiguous: set workload.time_unit to s or ms"
            )
        return number * SECONDS_PER[self._unit]

    def _since_origin(self, moment: datetime) -> float:
        self._origin = self._origin or moment
        if (moment.tzinfo is None) != (self._origin.tzinfo is None):
            raise ValueError("ambiguous: some times have a zone and some do not")
        return (moment - self._origin).total_seconds()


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
