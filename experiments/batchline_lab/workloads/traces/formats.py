"""Recognises a published format from the columns' names."""

from collections.abc import Iterable
from typing import NamedTuple

from batchline_lab.workloads.traces.names import normalise

FORMAT_BY_COLUMN = {"contexttokens": "Azure", "arrivedat": "Vidur", "conversations": "ShareGPT"}


class Format(NamedTuple):
    name: str
    time_unit: str | None = None  # of a numeric `timestamp`, where the format fixes it
    hash_tokens: int = 0  # that one hash covers


def recognise(column_names: Iterable[str], has_prompts: bool) -> Format:
    names = set(map(normalise, column_names))
    if {"hashids", "chatid"} <= names:
        return Format("Qwen-Bailian", "s", hash_tokens=16)
    if "hashids" in names:
        return Format("Mooncake", "ms", hash_tokens=512)
    if "requesttokens" in names:
        return Format("BurstGPT", "s")
    for column, name in FORMAT_BY_COLUMN.items():
        if column in names:
            return Format(name)
    return Format("prompts" if has_prompts else "lengths")


def customary_unit(time_column: str, trace_format: Format) -> str | None:
    """For a name that states no unit."""
    name = normalise(time_column)
    if name in ("timestamp", "time"):  # traces use these for any unit
        return trace_format.time_unit
    return (
        "s" if name in ("arrivedat", "arrival", "arrivals", "arrivaltime", "timestamps") else None
    )
