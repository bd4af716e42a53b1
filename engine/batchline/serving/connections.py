"""Bounds on what clients can hold outside the queue: connections, half-sent and unread bytes.

While the server waits for a client to send or to read, that client's time runs down, and each byte
that it moves earns some back. At a limit, the client with the least time left is dropped. So
those that stall make way for those that do not.
"""

import asyncio
import json
import time
from collections.abc import Iterable
from http import HTTPStatus
from operator import attrgetter
from typing import Any, NamedTuple

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from batchline.serving.protocol import ApiError

MIN_BYTES_PER_S = 4096
SWEEP_S = 0.25
CROWDED_TIMEOUT_S = 2  # for readers, while unread replies exceed their bound


class ClientLimits(NamedTuple):
    timeout_s: float = 30
    spare_connections: int = 1024  # beyond one for each request that the queue can hold
    buffered_bytes: int = 2**26  # for unfinished uploads together, and again for unread replies


class Connection(H11Protocol):
    """uvicorn's HTTP connection, with a deadline that its client extends by making progress."""

    def __init__(self, pool: "Connections", **options: Any) -> None:
        super().__init__(**options)
        self._pool = pool
        self.deadline = time.monotonic() + pool.limits.timeout_s
        self.unread_bytes = 0  # as of the last sweep

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._pool.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.forget(self)
        self._discard_body()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.conn.our_state is not h11.DONE:  # else this is the rest of a refused body
            self._extend_deadline(len(data) / MIN_BYTES_PER_S)
        super().data_received(data)
        uploading = self.conn.their_state is h11.SEND_BODY and self._is_unanswered()
        self._pool.count_upload(self, len(data) if uploading else None)

    def on_response_complete(self) -> None:
        self._pool.count_upload(self, None)
        self._discard_body()
        self._extend_deadline(self._pool.limits.timeout_s)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._extend_deadline(self._pool.limits.timeout_s)
        super().resume_writing()

    def keeps_us_waiting(self) -> bool:
        sending = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return sending or self.transport.get_write_buffer_size() > 0

    def settle_time(self) -> None:
        """Credit what the client has read, and the time in which the server was the slow one."""
        before, self.unread_bytes = self.unread_bytes, self.transport.get_write_buffer_size()
        self._extend_deadline(max(0, before - self.unread_bytes) / MIN_BYTES_PER_S)
        if not self.keeps_us_waiting():
            self._extend_deadline(self._pool.limits.timeout_s)

    def drop(self, error: ApiError) -> None:
        """Close at once, with the error if a request waits for its answer."""
        if self._is_unanswered():
            body = json.dumps(error.body())
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                "retry-after: 1\r\nconnection: close\r\n\r\n"
            )
            self.transport.write((head + body).encode())
        self.transport.abort()
        self._pool.forget(self)

    def _is_unanswered(self) -> bool:
        return self.conn.our_state is h11.SEND_RESPONSE

    def _extend_deadline(self, seconds: float) -> None:
        self.deadline = min(self.deadline + seconds, time.monotonic() + self._pool.limits.timeout_s)

    def _discard_body(self) -> None:
        if self.cycle is not None:
            self.cycle.body = bytearray()


class Connections:
    """The open connections, of which the one nearest its deadline is dropped at a limit."""

    def __init__(self, limits: ClientLimits, max_open: int) -> None:
        self.limits = limits
        self._max_open = max_open
        self._open: set[Connection] = set()
        self._uploads: dict[Connection, int] = {}  # the bytes of each so far
        self._upload_bytes = 0

    def admit(self, connection: Connection) -> None:
        self._open.add(connection)
        if len(self._open) > self._max_open:
            waited_for = filter(Connection.keeps_us_waiting, self._open)  # the new one, at least
            message = f"the server holds at most {self._max_open:,} connections"
            _drop_slowest(waited_for, message)

    def forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self.count_upload(connection, None)

    def count_upload(self, connection: Connection, more_bytes: int | None) -> None:
        """Count more bytes of an unfinished upload, or with None forget it."""
        if more_bytes is None:
            self._upload_bytes -= self._uploads.pop(connection, 0)
            return
        self._uploads[connection] = self._uploads.get(connection, 0) + more_bytes
        self._upload_bytes += more_bytes
        while self._upload_bytes > self.limits.buffered_bytes:
            message = f"unfinished uploads may hold {self.limits.buffered_bytes:,} bytes in all"
            _drop_slowest(self._uploads, message)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self._sweep(time.monotonic())

    def _sweep(self, now: float) -> None:
        for connection in self._open:
            connection.settle_time()
        unread_bytes = sum(connection.unread_bytes for connection in self._open)
        for connection in sorted(self._open, key=attrgetter("deadline")):
            crowding = connection.unread_bytes and unread_bytes > self.limits.buffered_bytes
            allowed_s = CROWDED_TIMEOUT_S if crowding else self.limits.timeout_s
            behind_s = now + self.limits.timeout_s - connection.deadline
            if behind_s > min(allowed_s, self.limits.timeout_s):
                unread_bytes -= connection.unread_bytes
                connection.drop(ApiError(408, "the request arrived too slowly", code="timeout"))


def _drop_slowest(connections: Iterable[Connection], message: str) -> None:
    min(connections, key=attrgetter("deadline")).drop(ApiError(429, message, code="queue_full"))
