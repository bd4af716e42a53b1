"""Gives every point of a launch the same trace, or the same refusal. Jobs meet through files."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from batchline.checks import SettingError
from batchline_lab.results.files import write_atomically
from batchline_lab.workloads.settings import ColumnNames
from batchline_lab.workloads.traces import Trace, read_trace


class TraceQuery(NamedTuple):
    path: Path
    num_requests: int | None
    time_unit: str | None
    skip: int
    columns: ColumnNames
    hash_tokens: int | None
    date_order: str | None = None
    decimal: str | None = None

    def read(self) -> Trace:
        return read_trace(**self._asdict())


class FirstReading(BaseModel):
    refusal: str | None = None
    fingerprint: str | None = None


def read_steady_trace(query: TraceQuery, launch_folder: Path) -> Trace:
    version = _file_for(query.path, launch_folder)
    outcome = _file_for(query, launch_folder)
    with FileLock(version.with_suffix(".lock")):  # parallel jobs wait for the first one's verdict
        if not version.exists():
            write_atomically(version, _version(query.path))
        if not outcome.exists():
            if _version(query.path) != version.read_bytes():
                raise _changed(query.path)
            return _read_first(query, outcome)

    first = FirstReading.model_validate_json(outcome.read_bytes())
    if first.refusal is not None:
        raise SettingError(first.refusal)
    trace = query.read()
    # A log that only grew past the rows that are read is still the same workload.
    was_touched = _version(query.path) != version.read_bytes()
    if was_touched and trace_fingerprint(trace) != first.fingerprint:
        raise _changed(query.path)
    return trace


def _read_first(query: TraceQuery, outcome: Path) -> Trace:
    try:
        trace = query.read()
    except SettingError as error:
        refusal = str(error).encode(errors="backslashreplace").decode()
        write_atomically(outcome, FirstReading(refusal=refusal).model_dump_json().encode())
        raise
    first = FirstReading(fingerprint=trace_fingerprint(trace))
    write_atomically(outcome, first.model_dump_json().encode())
    return trace


def trace_fingerprint(trace: Trace) -> str:
    """Return a digest of the requests that were read, whatever file they came from."""
    hashed = hashlib.sha256(str(trace.hash_tokens).encode())
    for request in trace.requests:
        hashed.update(repr(tuple(request)).encode())
    return hashed.hexdigest()[:16]


def _file_for(key: object, launch_folder: Path) -> Path:
    return launch_folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.trace"


def _version(path: Path) -> bytes:
    try:
        status = path.stat()
    except OSError:  # reading it gives the cause
        return b""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _changed(path: Path) -> SettingError:
    return SettingError(
        f"workload.path={path} changed during the sweep, so this point would not compare with the "
        "earlier ones; run the sweep again, on a copy if the file is still being written"
    )
