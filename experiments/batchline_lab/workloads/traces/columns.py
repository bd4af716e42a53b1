"""Chooses the column for each field of a request, and accounts for the others."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batchline_lab.workloads.settings import NO_COLUMN, ColumnNames
from batchline_lab.workloads.traces.names import (
    LIKELY,
    Field,
    Look,
    Meaning,
    look_of,
    meaning_of,
    normalise,
    split_unit,
    words_of,
)
from batchline_lab.workloads.traces.times import looks_like_a_moment

NESTING = "\x1f"  # joins the keys on the way to a value in a JSON record; shown as a dot
MAPPED = -1  # outranks every name
IDENTIFIERS = {"id", "seed", "hash", "key", "user", "uid", "bytes"}
EXPECTED = (
    "expected prompt and output lengths (such as ContextTokens, GeneratedTokens), `prompt` or "
    "`conversations`; workload.columns.input_len, .output_len and .prompt name other columns"
)


class ColumnError(ValueError):
    def __init__(self, cause: str, column: str | None = None) -> None:
        super().__init__(cause)
        self.column = column


class Column(NamedTuple):
    name: str  # as the file spells it
    position: int
    rank: int
    depth: int = 0  # within a JSON record
    unit: str | None = None
    holds_ids: bool = False


def override(key: str, name: str) -> str:
    """As it is typed in a shell, for Hydra."""
    value = name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else shlex.quote(f'"{name}"')
    return f"workload.columns.{key}={value}"


def shown(name: str) -> str:
    return name.replace(NESTING, ".")


def fields_in(names: Sequence[str], mapping: ColumnNames) -> set[Field]:
    return set(_candidates(names, mapping))


def is_enough(fields: set[Field], mapping: ColumnNames) -> bool:
    has_output = "output_len" in fields or mapping.output_len == NO_COLUMN
    return ("input_len" in fields and has_output) or bool(fields & {"prompt", "conversation"})


def choose_columns(names: Sequence[str], mapping: ColumnNames) -> dict[Field, Column]:
    listed = [shown(name)[:40] for name in names[:20]]
    for key, wanted in mapping.stated().items():
        # A JSON record may leave out its output length.
        if key != "output_len" and wanted != NO_COLUMN and not _positions(wanted, names):
            raise ColumnError(f"{override(key, wanted)} names no column; found {listed}")
    candidates = _candidates(names, mapping)
    if not is_enough(set(candidates), mapping):
        raise ColumnError(f"{EXPECTED}; found {listed}")
    return {field: _best(field, columns) for field, columns in candidates.items()}


def unused_columns(
    names: Sequence[str], sample: Sequence[object], used: dict[Field, Column]
) -> dict[str, Look]:
    """Those that look like a time or a length, by their name or their value in `sample`."""
    taken = {column.position for column in used.values()}
    unused = {}
    for position, name in enumerate(names):
        value = sample[position] if position < len(sample) else None
        if position not in taken and (look := _look(name, value)):
            unused[shown(name)] = look
    return unused


def refuse_what_may_be_missed(
    unused: dict[str, Look], used: dict[Field, Column], mapping: ColumnNames
) -> None:
    """Without it, requests would arrive at once or get a default length."""
    lacks_time = "time" not in used and mapping.time is None
    lacks_output = not used.keys() & {"output_len", "conversation"} and mapping.output_len is None
    for name, look in unused.items():
        if look == "moment" and lacks_time:
            advice = _use_or_ignore("time", name)
            raise ColumnError(f"ambiguous: it may hold the arrival times; {advice}", name)
        if look == "gap" and lacks_time:
            advice = f"add them up into arrival times, or set {override('time', NO_COLUMN)}"
            raise ColumnError(f"it may hold the gaps between arrivals; {advice}", name)
        if look == "output length" and lacks_output:
            advice = _use_or_ignore("output_len", name)
            raise ColumnError(f"ambiguous: it may hold the output tokens; {advice}", name)


def _use_or_ignore(key: str, name: str) -> str:
    return f"set {override(key, name)} if it does, and else {override(key, NO_COLUMN)}"


def _candidates(names: Sequence[str], mapping: ColumnNames) -> dict[Field, list[Column]]:
    candidates: dict[Field, list[Column]] = defaultdict(list)
    settled = set()
    taken = set()
    for key, wanted in mapping.stated().items():
        field: Field = "prompt" if key == "prompt_ids" else key
        settled.add(field)
        for position in [] if wanted == NO_COLUMN else _positions(wanted, names):
            name = shown(names[position])
            holds_ids = key == "prompt_ids" or _names_ids(name)
            column = Column(name, position, MAPPED, unit=split_unit(name)[1], holds_ids=holds_ids)
            candidates[field].append(column)
            taken.add(position)

    for position, name in enumerate(names):
        meaning = _meaning(name)
        if meaning and meaning.field not in settled and position not in taken:
            column = Column(
                name=shown(name),
                position=position,
                rank=meaning.rank,
                depth=name.count(NESTING),
                unit=meaning.unit,
                holds_ids=_names_ids(name),
            )
            candidates[meaning.field].append(column)

    # A guess at a prompt does not displace what the file states.
    is_guess = all(column.rank >= LIKELY for column in candidates.get("prompt", ()))
    if is_guess and candidates.keys() & {"input_len", "conversation"}:
        candidates.pop("prompt", None)
    return dict(candidates)


def _meaning(name: str) -> Meaning | None:
    *parents, key = name.split(NESTING)
    meaning = meaning_of(key)
    if meaning is None or not parents:
        return meaning
    # `usage.prompt_tokens` is the request's, but `user.created_at` and `response.text` are not.
    if meaning.field in ("input_len", "output_len") or parents in (["body"], ["request"]):
        return meaning._replace(rank=max(meaning.rank, LIKELY))
    return None


def _names_ids(name: str) -> bool:
    return normalise(name).endswith("ids")


def _positions(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [position for position, name in enumerate(names) if shown(name) == wanted]
    if exact or not normalise(wanted):
        return exact
    return [position for position, name in enumerate(names) if normalise(name) == normalise(wanted)]


def _best(field: Field, columns: list[Column]) -> Column:
    best, *others = sorted(columns, key=lambda column: (column.rank, column.depth))
    if others and (others[0].rank, others[0].depth) == (best.rank, best.depth):
        advice = f"choose one, as in {override(field, best.name)}"
        if others[0].name == best.name:
            advice = "rename one"
        cause = f"ambiguous: it means the same as {best.name!r}; {advice}"
        raise ColumnError(cause, others[0].name)
    return best


def _look(name: str, value: object) -> Look | None:
    key = name.rpartition(NESTING)[2]
    meaning = meaning_of(key)
    if meaning and meaning.field == "time":
        return "moment"
    if not IDENTIFIERS.intersection(words_of(key)) and looks_like_a_moment(value):
        return "moment"
    return look_of(key) or ("other" if meaning else None)
