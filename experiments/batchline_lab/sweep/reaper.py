"""Ends a sweep's workers when the sweep ends, even if it was killed.

A killed process can do nothing, so a small one of its own watches for the end of their pipe.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

LOOK_EVERY_S = 0.2


@contextmanager
def reaping_workers() -> Iterator[None]:
    """Leaving the block in good order ends nothing: the launcher has then seen to its workers."""
    command = [sys.executable, "-P", __file__, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        yield
        reaper.kill()


def _watch(sweep: psutil.Process) -> None:
    workers: set[psutil.Process] = set()  # these tell a process from a later one with its id
    while not select.select([sys.stdin], [], [], LOOK_EVERY_S)[0]:
        with suppress(psutil.NoSuchProcess):
            workers.update(sweep.children(recursive=True))
    for worker in workers - {psutil.Process()}:
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])))
