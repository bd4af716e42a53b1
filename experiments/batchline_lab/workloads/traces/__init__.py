"""Reads request traces, recognised from their content. docs/traces.md lists formats and limits."""

from collections import deque
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from batchline_lab.workloads.settings import MAX_REQUESTS, NO_COLUMN, ColumnNames
from batchline_lab.workloads.traces.columns import override
from batchline_lab.workloads.traces.hashes import tokens_per_hash
from batchline_lab.workloads.traces.layout import Layout, TraceRecord, TraceRequest
from batchline_lab.workloads.traces.prompts import settle_prompts
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.records import read_records
from batchline_lab.workloads.traces.source import TraceError, open_source
from batchline_lab.workloads.traces.summaries import is_unlabelled_total, without_summaries

__all__ = ["Trace", "TraceRequest", "read_trace"]


class Trace(NamedTuple):
    format: str
    requests: list[TraceRequest]  # in order of time, which starts at 0, or is None throughout
    hash_tokens: int
    account: tuple[str, ...] = ()  # of how the file was understood, in sentences

    def has_text(self) -> bool:
        return any(isinstance(request.prompt, str) for request in self.requests)


def read_trace(
    path: str | Path,
    num_requests: int | None = None,
    time_unit: str | None = None,
    skip: int = 0,
    columns: ColumnNames | None = None,
    hash_tokens: int | None = None,
) -> Trace:
    """Takes `num_requests` rows in file order, after the first `skip`, and then sorts them."""
    reading = Reading(Path(path).expanduser(), time_unit, columns or ColumnNames())
    requests, layout = _read_requests(reading, num_requests, skip)
    _account_for_outputs(requests, reading)
    if "prompt" in layout.columns and "conversation" not in layout.columns:
        requests = settle_prompts(requests, layout, reading)
    if hash_tokens is None or "hashes" not in layout.columns:
        hash_tokens = tokens_per_hash(requests, layout.format.hash_tokens, reading)
    if "time" in layout.columns:
        layout.check_times([request.time or 0.0 for request in requests])
        requests = _in_order_from_zero(requests)
    return Trace(layout.format.name, requests, hash_tokens, reading.account(layout.time_unit))


def _read_requests(
    reading: Reading, num_requests: int | None, skip: int
) -> tuple[list[TraceRequest], Layout]:
    requests: list[TraceRequest] = []
    latest: deque[TraceRecord] = deque(maxlen=2)
    with open_source(reading.path, whole=num_requests is None) as source:
        past = None if num_requests is None else skip + num_requests
        records = without_summaries(read_records(source, reading), reading)
        for record in islice(records, skip, past):
            layout, values, line = record
            if len(requests) == MAX_REQUESTS:
                cause = f"at most {MAX_REQUESTS:,} requests are read; set workload.num_requests"
                raise TraceError(reading.path, cause, line)
            requests.append(layout.read(values, line))
            latest.append(record)
    if not requests:
        cause = f"it holds no requests{f' past workload.skip={skip}' if skip else ''}"
        raise TraceError(reading.path, cause)
    last = latest[-1]
    if is_unlabelled_total(requests, last, before=latest[0]):
        reading.skip("row that is the sum of those above", last.line)
        requests.pop()
    return requests, last.layout


def _account_for_outputs(requests: list[TraceRequest], reading: Reading) -> None:
    lacking = sum(request.output_len is None and request.reply is None for request in requests)
    wanted = reading.mapping.output_len
    if lacking == len(requests) and wanted and wanted != NO_COLUMN:
        raise TraceError(reading.path, f"{override('output_len', wanted)} names no column")
    if lacking:
        reading.remark(f"{lacking:,} requests state no output length, and get workload.output_len.")


def _in_order_from_zero(requests: list[TraceRequest]) -> list[TraceRequest]:
    ordered = sorted(requests, key=attrgetter("time"))
    origin = ordered[0].time or 0.0
    return [
        TraceRequest(round((request.time or 0.0) - origin, 6), *request[1:]) for request in ordered
    ]
