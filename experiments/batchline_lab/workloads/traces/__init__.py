"""Reads request traces, recognised from their content. docs/traces.md lists the formats and limits."""

from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from batchline_lab.sweep.settings import MAX_REQUESTS
from batchline_lab.workloads.traces.formats import Row
from batchline_lab.workloads.traces.records import read_records
from batchline_lab.workloads.traces.source import TraceError, open_source

__all__ = ["Row", "Trace", "read_trace"]


class Trace(NamedTuple):
    format: str
    rows: list[Row]  # in order of time, which starts at 0, or is None throughout
    hash_tokens: int

    def has_text(self) -> bool:
        return any(isinstance(row.prompt, str) for row in self.rows)


def read_trace(
    path: str | Path, num_requests: int | None = None, time_unit: str | None = None
) -> Trace:
    """Takes the first `num_requests` rows in file order, and then sorts them."""
    path, layout = Path(path).expanduser(), None
    rows: list[Row] = []
    with open_source(path, whole=num_requests is None) as source:
        for layout, record, line in islice(read_records(source, time_unit), num_requests):
            if len(rows) == MAX_REQUESTS:
                raise TraceError(
                    path,
                    f"at most {MAX_REQUESTS:,} requests are read; set workload.num_requests",
                    line,
                )
            rows.append(layout.read(record, line))
    if layout is None:
        raise TraceError(path, "it holds no requests")
    if rows[0].time is not None:
        rows.sort(key=itemgetter(0))
        origin = rows[0].time or 0.0
        rows = [Row(round((row.time or 0.0) - origin, 6), *row[1:]) for row in rows]
    return Trace(layout.format, rows, layout.hash_tokens)
