"""Parsing and tokenising, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from batchline.serving.errors import ApiError

LARGE_BYTES = 2**16

T = TypeVar("T")


class Intake:
    """Large bodies take turns on one thread, which bounds their memory. Small ones pass them."""

    def __init__(self, most_waiting: int) -> None:
        self._thread = ThreadPoolExecutor(1, "batchline-intake")
        self._most_waiting = most_waiting
        self._waiting = 0

    async def run(self, work: Callable[[], T], body_bytes: int) -> T:
        if body_bytes <= LARGE_BYTES:
            return await asyncio.to_thread(work)
        if self._waiting >= self._most_waiting:
            message = f"the queue is full: {self._waiting} large bodies wait to be read"
            raise ApiError(429, message, code="queue_full")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._waiting -= 1
