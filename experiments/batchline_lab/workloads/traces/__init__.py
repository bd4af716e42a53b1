"""Reads request traces, recognised from their content. docs/traces.md lists formats and limits."""

from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from batchline_lab.workloads.settings import MAX_REQUESTS
from batchline_lab.workloads.traces.layout import TraceRequest
from batchline_lab.workloads.traces.records import read_records
from batchline_lab.workloads.traces.source import TraceError, open_source

__all__ = ["Trace", "TraceRequest", "read_trace"]


class Trace(NamedTuple):
    format: str
    requests: list[TraceRequest]  # in order of time, which starts at 0, or is None throughout
    hash_tokens: int

    def has_text(self) -> bool:
        return any(isinstance(request.prompt, str) for request in self.requests)


def read_trace(
    path: str | Path, num_requests: int | None = None, time_unit: str | None = None, skip: int = 0
) -> Trace:
    """Takes `num_requests` rows in file order, after the first `skip`, and then sorts them."""
    path = Path(path).expanduser()
    layout = None
    requests: list[TraceRequest] = []
    with open_source(path, whole=num_requests is None) as source:
        past = None if num_requests is None else skip + num_requests
        for layout, values, line in islice(read_records(source, time_unit), skip, past):
            if len(requests) == MAX_REQUESTS:
                cause = f"at most {MAX_REQUESTS:,} requests are read; set workload.num_requests"
                raise TraceError(path, cause, line)
            requests.append(layout.read(values, line))
    if layout is None:
        raise TraceError(
            path, f"it holds no requests{f' past workload.skip={skip}' if skip else ''}"
        )
    if requests[0].time is not None:
        requests = _in_order_from_zero(requests)
    return Trace(layout.format.name, requests, layout.format.hash_tokens)


def _in_order_from_zero(requests: list[TraceRequest]) -> list[TraceRequest]:
    ordered = sorted(requests, key=attrgetter("time"))
    origin = ordered[0].time or 0.0
    return [request._replace(time=round((request.time or 0.0) - origin, 6)) for request in ordered]
