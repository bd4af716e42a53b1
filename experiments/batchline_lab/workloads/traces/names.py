"""What a column's name says that it holds."""

import re
import unicodedata
from typing import Literal, NamedTuple

Field = Literal["time", "input_len", "output_len", "prompt", "hashes", "conversation"]
# What an unused column seems to hold. A `moment` or a `gap` could be the arrivals.
Look = Literal["moment", "gap", "duration", "output length", "other"]

# Of two columns for one field, the lower rank is taken.
STANDARD = 0
STANDARD_TEXT = 1  # ids are exact, and text needs a tokenizer
LIKELY = 2
START = 3  # a request may have queued before it started
VAGUE = 4  # `time_ms` and `request_time` are latencies in some logs
STANDARD_CAP = 5  # an answer may be shorter than its cap
LIKELY_CAP = 6

UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec msecs milli millis millisecond milliseconds",
    "us": "us μs usec usecs micro micros microsecond microseconds",
    "ns": "ns nsec nano nanos nanosecond nanoseconds",
    "min": "min mins minute minutes",
    "h": "h hr hrs hour hours",
}
UNIT_OF = {word: unit for unit, words in UNIT_WORDS.items() for word in words.split()}
QUALIFIERS = {"utc", "gmt", "local", "iso", "iso8601", "unix", "epoch", "in", "since", "relative"}
WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
JOINED_UNIT = re.compile(r"(.*(?:time|timestamp|arrival|at))(ms|us|ns)")

# These are matched against names in lower case, without spaces or punctuation.
OF_A_REQUEST = "(request|req|query|event)?"
MOMENT = "(at|on|ts|time|timestamp|date|datetime|offset)?"
TIME_NAMES = (
    (STANDARD, "timestamps?|time|arrivedat|arrivals?|arrivaltime"),
    (
        LIKELY,
        f"{OF_A_REQUEST}(arriv(al|ed|e)|creat(ed|e|ion)|receive?d?|recv|submit(ted)?|submission"
        f"|sen[td]|issued?|enqueued?|requested){MOMENT}|{OF_A_REQUEST}(ts|timestamp|datetime)"
        "|timegenerated",
    ),
    (START, f"{OF_A_REQUEST}(start(ed)?|begin){MOMENT}"),
    (VAGUE, f"{OF_A_REQUEST}time(offset)?|t|offset"),
)
COUNT = "(num|n|numberof|total)?"
TOKENS = "((tokens?|toks?)(count|len|length|num)?|len|length|seqlen)(tokens|intokens)?"
IN = "(input|in|prompt|context|ctx|prefill|request|req|query)"
OUT = "(output|out|response|resp|completion|generated|generation|gen|decode|answer|reply|new)"
OTHER_NAMES: tuple[tuple[Field, int, str], ...] = (
    ("input_len", STANDARD, "(context|numprefill|request|input|prompt)tokens"),
    ("input_len", STANDARD, "inputlength|inputlen|promptlen"),
    ("input_len", LIKELY, f"{COUNT}({IN}{TOKENS}|tokens{IN})|isl|promptevalcount"),
    ("output_len", STANDARD, "(generated|numdecode|response|output|completion)tokens"),
    ("output_len", STANDARD, "outputlength|outputlen"),
    ("output_len", LIKELY, f"(expected)?{COUNT}({OUT}{TOKENS}|tokens{OUT})|osl|evalcount"),
    ("output_len", STANDARD_CAP, "max(new)?tokens"),
    ("output_len", LIKELY_CAP, f"max{OUT}{TOKENS}|maxtokenstosample|(n|num)predict"),
    ("prompt", STANDARD, "prompt(token)?ids"),
    ("prompt", STANDARD_TEXT, "prompt|text"),
    ("prompt", LIKELY, "(input|token|inputtoken)ids|(prompt|input)text"),
    ("hashes", STANDARD, "hashids"),
    ("conversation", STANDARD, "conversations"),
)

# These are searched for in a name's words, with spaces between them.
A_LENGTH = r"tokens|\b(token|toks?|len|lens|lengths?|size|chars|characters|words|bytes|[io]sl)\b"
AN_OUTPUT = r"\b(out|output|resp|response|completion|gen|generated|decode|answer|reply|new)"
LOOKS: tuple[tuple[Look, str], ...] = (
    ("gap", r"inter ?arrival|\b(iat|gap|delta|interval|delay|since (last|prev\w*))\b"),
    (
        "duration",
        r"latenc|duration|elapsed|took|timeout|\b(ttft|tpot|itl|tbt|e2el?|rtt|runtime|per)\b"
        r"|\btime (to|taken|spent|in queue)\b"
        r"|\b(response|process\w*|queue\w*|wait\w*|service|exec\w*|inference|generation|prefill"
        r"|decode|total|think|run|compute|eval|gpu|cpu) ?(time|s|ms|us|ns|secs?|seconds)\b",
    ),
    ("moment", r"arriv|timestamp|datetime|\b(time|date|ts|when|clock|unix|utc)\b|ed (at|on)\b"),
    ("duration", r" (s|ms|us|μs|ns|secs?|seconds|millis\w*)$"),
    ("moment", r"^(s|ms|secs?|seconds|millis\w*|minutes?)$"),
    ("other", r"\b(details|reasoning|cached|cost|price|id)\b.*token|token.* (details|cost|price)"),
    ("output length", f"(?=.*({A_LENGTH}|count))(?=.*{AN_OUTPUT})"),
    ("other", f"{A_LENGTH}|hash(es| ids)|block ids|^(input|{OUT})s?( text| ids)?$"),
)


class Meaning(NamedTuple):
    field: Field
    rank: int
    unit: str | None = None  # of a time, where the name states it


def normalise(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def words_of(name: str) -> list[str]:
    return [word.lower() for word in WORD_BREAK.split(unicodedata.normalize("NFKC", name)) if word]


def meaning_of(name: str) -> Meaning | None:
    joined = normalise(name)
    for field, rank, pattern in OTHER_NAMES:
        if re.fullmatch(pattern, joined):
            return Meaning(field, rank)
    stem, unit = split_unit(name)
    for rank, pattern in TIME_NAMES:
        if not re.fullmatch(pattern, stem):
            continue
        is_plain = re.fullmatch(f"{pattern}|timestampms", joined)
        if rank == STANDARD and not is_plain:
            return Meaning("time", VAGUE if stem == "time" else LIKELY, unit)
        return Meaning("time", rank, unit)
    return None


def split_unit(name: str) -> tuple[str, str | None]:
    """`Arrival time (ms, UTC)` gives `arrivaltime` and `ms`."""
    words = [word for word in words_of(name) if word not in QUALIFIERS]
    if len(words) > 1 and words[-1] in UNIT_OF:
        return "".join(words[:-1]), UNIT_OF[words[-1]]
    if match := JOINED_UNIT.fullmatch("".join(words)):
        return match[1], match[2]
    return "".join(words), None


def look_of(name: str) -> Look | None:
    spaced = " ".join(words_of(name))
    return next((look for look, pattern in LOOKS if re.search(pattern, spaced)), None)
