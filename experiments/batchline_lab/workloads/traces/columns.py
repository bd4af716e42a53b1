"""Chooses the column for each field of a request, and recognises published formats."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from batchline_lab.workloads.settings import NO_COLUMN, ColumnNames
from batchline_lab.workloads.traces.names import OUT, Rank, normalise, words_of
from batchline_lab.workloads.traces.rows import TraceError
from batchline_lab.workloads.traces.table import ABSENT, Column, Table
from batchline_lab.workloads.traces.values import holds_moments, is_rising

MIN_RISING = 10  # latencies do not rise so many times in a row
# These are searched for in the words of an unused column's name, with spaces between them.
A_GAP = re.compile(r"inter ?arrival|\b(iat|gap|delta|interval|delay|since (last|prev\w*))\b")
A_MOMENT = re.compile(r"arriv|timestamp|datetime|\b(time|date|ts|clock|utc)\b|ed (at|on)\b|^m?s$")
A_DURATION = re.compile(
    r"latenc|duration|elapsed|\bper\b|\btime (to|taken|spent|in queue)\b"
    r"|\b(response|process\w*|queue\w*|wait\w*|service|exec\w*|inference|generation|prefill"
    r"|decode|total|think|run|compute|eval|gpu|cpu|e2e) time"
)
AN_IDENTIFIER = re.compile(r"\b(id|seed|hash|key|user|uid|bytes|version)\b")
AN_OUTPUT_LENGTH = re.compile(
    rf"(?!.*\b(details|reasoning|cost|price|per|id)\b)(?=.*\b{OUT})"
    r".*(tokens|\b(token|toks?|lens?|lengths?|size|chars|characters|words|bytes|count)\b)"
)


class Format(NamedTuple):
    name: str
    keys: set[str]  # that identify it
    time_unit: str | None = None  # of a numeric `timestamp`
    hash_tokens: int = 0  # that one hash covers


FORMATS = (
    Format("Qwen-Bailian", {"hashids", "chatid"}, "s", hash_tokens=16),
    Format("aiperf", {"inputlength", "sessionid"}, "ms", hash_tokens=512),
    Format("aiperf", {"textinput"}, "ms", hash_tokens=512),
    Format("Mooncake", {"hashids"}, "ms", hash_tokens=512),
    Format("BurstGPT", {"requesttokens", "responsetokens"}, "s"),
    Format("Azure", {"contexttokens"}),
    Format("Vidur", {"arrivedat"}),
    Format("ShareGPT", {"conversations"}),
)


def recognise(table: Table, has_prompts: bool) -> Format:
    names = {normalise(column.name) for column in table.columns}
    unnamed = Format("prompts" if has_prompts else "lengths", set())
    return next((known for known in FORMATS if known.keys <= names), unnamed)


def customary_unit(time: Column, trace_format: Format) -> str | None:
    name = normalise(time.name)
    if name in ("arrivedat", "arrival", "arrivals", "arrivaltime", "timestamps"):
        return "s"
    return trace_format.time_unit if name == "timestamp" else None


def choose_columns(table: Table, mapping: ColumnNames) -> dict[str, Column]:
    candidates: dict[str, list[tuple[Rank, Column]]] = defaultdict(list)
    for column in table.columns:
        if column.meaning:
            field, rank = column.meaning
            if rank == Rank.VAGUE and holds_moments(column):
                rank = Rank.USUAL
            candidates[field].append((rank, column))
    for key, wanted in mapping.stated().items():
        if wanted != NO_COLUMN and key not in candidates:
            error = TraceError(f"workload.columns.{key}={wanted} names no column")
            raise error.quoting("The columns", [column.name for column in table.columns])
    return {field: _best(field, columns) for field, columns in candidates.items()}


def _best(field: str, candidates: list[tuple[Rank, Column]]) -> Column:
    """Choose a field's best column, and fill its gaps from JSON keys with other spellings."""
    (best_rank, best), *others = sorted(candidates, key=lambda candidate: candidate[0])
    for rank, other in others:
        pairs = list(zip(best.cells, other.cells, strict=True))
        # Two time columns may differ in their unit, so one never fills the other.
        differ = any(
            one != two and (field == "time" or ABSENT not in (one, two)) for one, two in pairs
        )
        if rank == best_rank and differ and field in ColumnNames.model_fields and field != "count":
            raise _doubt_between(best, other, field)
        if field != "time":
            best = replace(best, cells=[two if one is ABSENT else one for one, two in pairs])
    return best


def _doubt_between(one: Column, other: Column, field: str) -> TraceError:
    cause = (
        f"ambiguous: it may hold the same as column {one.number}; "
        f"set workload.columns.{field}={one.number} or workload.columns.{field}={other.number}"
    )
    return other.error(cause).quoting(f"Column {one.number}", one.name)


def _doubt_about(column: Column, field: str, reading: str) -> TraceError:
    return column.error(
        f"ambiguous: it may hold {reading}; set workload.columns.{field}={column.number} "
        f"to use it, or workload.columns.{field}={NO_COLUMN}"
    )


def refuse_what_may_be_missed(
    unused: list[Column], used: dict[str, Column], mapping: ColumnNames
) -> None:
    """Refuse an unused column that may hold the arrival times or the output lengths."""
    time = used.get("time")
    lacks_time = time is None and mapping.time is None
    lacks_output = not used.keys() & {"output_len", "conversation"} and mapping.output_len is None
    for column in unused:
        words = " ".join(words_of(column.name))
        is_duration = A_DURATION.search(words)
        has_moments = holds_moments(column) and not (is_duration or AN_IDENTIFIER.search(words))
        if time and has_moments and _may_hold_latencies(time):
            raise _doubt_between(time, column, "time")
        if lacks_time and A_GAP.search(words):
            raise column.error(
                "it may hold the gaps between arrivals; add them up into arrival times, or set "
                f"workload.columns.time={NO_COLUMN}, or workload.columns.session to join turns"
            )
        if lacks_time and (has_moments or (A_MOMENT.search(words) and not is_duration)):
            raise _doubt_about(column, "time", "the arrival times")
        if lacks_output and AN_OUTPUT_LENGTH.match(words):
            raise _doubt_about(column, "output_len", "the output tokens")


def _may_hold_latencies(time: Column) -> bool:
    """Return whether the time column has plain numbers under a name like `time` or `timestamp`."""
    is_vague = time.meaning == ("time", Rank.VAGUE) or normalise(time.name) == "timestamp"
    return is_vague and not time.is_stated and not holds_moments(time)


def refuse_latencies(time: Column, seconds: list[float | None], is_unit_set: bool) -> None:
    """Refuse numbers under a vague name as arrivals, unless they rise, and hardly by chance."""
    if time.meaning != ("time", Rank.VAGUE) or holds_moments(time):
        return
    starts_at_zero = not str(time.cells[0]).strip(" 0.,")
    if not (is_rising(seconds) and (is_unit_set or starts_at_zero or len(seconds) >= MIN_RISING)):
        raise _doubt_about(time, "time", "latencies instead of arrival times")
