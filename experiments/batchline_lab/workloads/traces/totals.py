"""Tells a last row of totals from a request."""

import math
import re
from itertools import accumulate

from batchline_lab.workloads.traces.numbers import Notation, read_numbers
from batchline_lab.workloads.traces.table import Column, Table

LABEL = re.compile(r"\W{0,9}((grand )?totals?\b.{0,30}|sum\W{0,9})", re.IGNORECASE)
MIN_ROWS_SUMMED = 2  # a single row may simply have been repeated


def ends_in_a_total(
    table: Table, columns: dict[str, Column], notation: Notation, is_whole: bool
) -> bool:
    """The label may be a tenant's name, so the row must also hold the sums of its columns.

    The sums can be checked exactly only if the table `is_whole`, with no rows skipped.
    """
    if not any(map(_is_label, table.last_row)):
        return False
    time = columns.get("time")
    lengths = [columns[field] for field in ("input_len", "output_len") if field in columns]
    if any(_is_label(column.cells[-1]) for column in (time, *lengths) if column):
        return True
    has_a_time = time is not None and bool(re.search(r"\d", str(time.cells[-1])))
    if (has_a_time or not time) and len(table.lines) <= MIN_ROWS_SUMMED:
        return False
    if time and has_a_time and (":" in str(time.cells[-1]) or not is_whole):
        return False
    matches = []
    for column in [*lengths, time] if time and has_a_time else lengths:
        *above, last = read_numbers(column, notation, whole=column is not time)
        if last is not None:
            total = sum(filter(None, above))
            matches.append(math.isclose(last, total) or (last > total and not is_whole))
    return all(matches) and bool(matches or time)


def row_like_a_total(inputs: list[int], outputs: list[int | None]) -> int | None:
    """Return the first row whose lengths are the sums of all those above it."""
    for row, above in enumerate(accumulate(inputs[:-1]), start=1):
        is_sum = inputs[row] == above > 0 and row >= MIN_ROWS_SUMMED
        if is_sum and (outputs[row] or 0) == sum(filter(None, outputs[:row])):
            return row
    return None


def _is_label(cell: object) -> bool:
    return isinstance(cell, str) and bool(LABEL.fullmatch(cell))
