"""Leaves out the rows that sum up other rows."""

import re
from collections.abc import Iterator, Sequence

from batchline_lab.workloads.traces.layout import TraceRecord, TraceRequest
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.times import is_date

TOTAL = (
    "(grand |sub[ -]?)?totals?|totale|totaal|gesamt(summe|ergebnis)?|summe|suma"
    "|итого|合计|总计|合計"
)
STATISTIC = (
    r"sum|summary|overall|all|average|avg|mean|median|min(imum)?|max(imum)?|count|std|stdd?ev"
    r"|p(25|50|75|90|95|99)|(25|50|75)%|mittelwert|durchschnitt|moyenne|平均"
)
LABEL = re.compile(
    rf"[\s*=-]*((?P<total>{TOTAL})|{STATISTIC}|(total|sum|average|avg|mean)[ :(].*|\w+ total)"
    r"[\s*=:.-]*",
    re.IGNORECASE,
)
MAX_LABEL_CHARACTERS = 40
MAX_SUMMARY_ROWS = 20  # in a row
LEAST_ROWS_SUMMED = 5  # fewer add up to the next by chance, as in 100, 200, 300


def without_summaries(records: Iterator[TraceRecord], reading: Reading) -> Iterator[TraceRecord]:
    """`Total` marks a summary anywhere. `max` may be a plan's name, so it does only at the end."""
    held: list[tuple[TraceRecord, str]] = []
    ordinary: set[str] = set()  # labels that requests have had
    has_requests = False
    follows_a_total = False
    for record in records:
        label, is_total = _label(record)
        if is_total or (label and follows_a_total and label not in ordinary):
            reading.skip("summary row", record.line)
            follows_a_total = has_requests
        elif label and label not in ordinary and len(held) < MAX_SUMMARY_ROWS:
            held.append((record, label))
        else:
            if held:
                ordinary.update(label for _, label in held)
                yield from _released(held, reading)
                held = []
            has_requests = True
            follows_a_total = False
            yield record
    if has_requests:
        for record, _ in held:
            reading.skip("summary row", record.line)
    elif held:
        yield from _released(held, reading)


def is_unlabelled_total(
    requests: Sequence[TraceRequest], last: TraceRecord, before: TraceRecord
) -> bool:
    """Whether the last request's lengths are the sums of the others', and not by chance."""
    *others, total = requests
    has_a_gap = any(
        value in ("", None) and above not in ("", None)
        for value, above in zip(last.values, before.values, strict=False)
    )
    if len(others) < (2 if has_a_gap else LEAST_ROWS_SUMMED) or not total.input_len:
        return False
    inputs = sum(request.input_len for request in others)
    outputs = sum(request.output_len or 0 for request in others)
    return (total.input_len, total.output_len) == (inputs, outputs)


def _label(record: TraceRecord) -> tuple[str | None, bool]:
    layout, values, _ = record
    for position in layout.label_positions:
        value = values[position] if position < len(values) else None
        if not isinstance(value, str) or (value[:1].isdigit() and value[-1] != "%"):
            continue
        match = len(value) <= MAX_LABEL_CHARACTERS and LABEL.fullmatch(value)
        if not match or _has_a_date(record):
            continue
        prompt = layout.columns.get("prompt")
        if prompt is None or prompt.position != position:
            return value.strip(), bool(match["total"])
        if match["total"] or re.fullmatch(STATISTIC, value, re.IGNORECASE):
            return value.strip(), False  # a prompt may be any word
    return None, False


def _has_a_date(record: TraceRecord) -> bool:
    time = record.layout.columns.get("time")
    return bool(
        time and time.position < len(record.values) and is_date(record.values[time.position])
    )


def _released(held: list[tuple[TraceRecord, str]], reading: Reading) -> Iterator[TraceRecord]:
    if not any(sentence.startswith("Rows labelled") for sentence in reading.remarks):
        first, label = held[0]
        reading.remark(f"Rows labelled like {label!r} (line {first.line:,}) were read as requests.")
    return (record for record, _ in held)
