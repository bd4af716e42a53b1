"""Numbers and text as people and spreadsheets write them. What could mean two things is refused."""

import math
import re

from batchline_lab.workloads.settings import MAX_TOKENS

SPACED_THOUSANDS = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")
ONE_SEPARATOR_THEN_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}((\.\d{3})+,\d*|(\.\d{3}){2,})")
LIST_AS_TEXT = re.compile(r"(?:tensor|array)\(\[([^\]]*)\][^)]*\)|[\[({](.*)[\])}]|(.+)", re.DOTALL)
BETWEEN_IDS = re.compile(r"[\s,;|'\"]+")
WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")


def parse_number(value: object, delimiter: str = ",") -> float:
    if value in ("", None):
        raise ValueError("the value is missing")
    number = math.nan
    if isinstance(value, str):
        number = _number_in_text(value, delimiter)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{str(value)[:40]!r} is not a number")
    return number


def _number_in_text(value: str, delimiter: str) -> float:
    """A file with semicolons has decimal commas; one with commas has decimal points."""
    text = SPACED_THOUSANDS.sub("", value.strip())
    comma_may_be_decimal = "," in text and ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(text)
    if comma_may_be_decimal and delimiter not in ",;":
        raise ValueError(
            f"{value!r} is ambiguous: write it without a thousands separator, or with a point"
        )
    comma_is_decimal = comma_may_be_decimal and delimiter == ";"
    if POINT_THOUSANDS.fullmatch(text):
        text = text.replace(".", "")
    elif COMMA_THOUSANDS.fullmatch(text) and not comma_is_decimal:
        text = text.replace(",", "")
    if "_" in text:  # float() would pass over it
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def parse_count(value: object, delimiter: str = ",") -> int:
    if isinstance(value, str):
        if value.isdecimal() and len(value) < 8:
            return int(value)
        if ONE_SEPARATOR_THEN_THREE_DIGITS.fullmatch(value.strip()):
            return _count_with_separator(value, delimiter)
    number = parse_number(value, delimiter)
    if not (number.is_integer() and 0 <= number <= MAX_TOKENS):
        raise ValueError(f"{value!r} is not a whole number of tokens from 0 to {MAX_TOKENS:,}")
    return int(number)


def _count_with_separator(value: str, delimiter: str) -> int:
    """A count has no fraction, so the separator marks thousands, unless zeros alone follow it."""
    text = value.strip()
    only_zeros_follow = text.endswith("000")
    if "," in text and (delimiter == "," or not only_zeros_follow):
        return int(text.replace(",", ""))
    if delimiter == ";" and not only_zeros_follow:
        return int(text.replace(".", ""))
    raise ValueError(f"{value!r} is ambiguous: write a token count with digits only")


def parse_ids(value: object) -> tuple[int, ...]:
    """A list of ids; as text, in the way that JSON, NumPy, PyTorch or SQL prints one, or bare."""
    ids = value
    if isinstance(value, str) and (match := LIST_AS_TEXT.fullmatch(value.strip())):
        inside = "".join(match.groups(default=""))
        items = [item for item in BETWEEN_IDS.split(inside) if item]
        ids = list(map(int, items)) if "".join(items).isdecimal() else items
    if isinstance(ids, list):
        if all(type(item) is int for item in ids):
            return tuple(ids)
        if all(WHOLE_NUMBER.fullmatch(str(item)) for item in ids):
            return tuple(int(str(item).removesuffix(".0")) for item in ids)
    raise ValueError(f"{str(value)[:40]!r} is not a list of integers")


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{str(value)[:40]!r} is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not valid Unicode; save the file as UTF-8") from None
    return value
