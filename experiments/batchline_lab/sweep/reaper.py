"""Ends a sweep's workers and removes its launch's folder, even if the sweep is killed.

A killed process can do nothing, so a small one of its own watches for the end of their pipe.
"""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LOOK_EVERY_S = 0.2
TO_END_S = 1.0


@contextmanager
def reaping(folder: os.PathLike[str], has_workers: bool) -> Iterator[None]:
    """Leave the cleaning to the reaper, unless the block ends with the folder already gone."""
    parent = [str(os.getpid())] if has_workers else []
    command = [sys.executable, "-P", __file__, os.fspath(folder), *parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        yield
        if not os.path.exists(folder):  # the launcher has seen to its workers
            reaper.kill()


def _end_workers_with(parent: int) -> None:
    import psutil

    workers: set[psutil.Process] = set()  # these tell a process from a later one with its id
    with suppress(psutil.NoSuchProcess):
        sweep = psutil.Process(parent)
        while not select.select([sys.stdin], [], [], LOOK_EVERY_S)[0]:
            workers.update(sweep.children(recursive=True))
    workers -= {psutil.Process()}
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.terminate()
    for worker in psutil.wait_procs(workers, timeout=TO_END_S)[1]:  # submitit's ignore SIGTERM
        with suppress(psutil.NoSuchProcess):
            worker.kill()


if __name__ == "__main__":
    folder, *parent = sys.argv[1:]
    if parent:
        _end_workers_with(int(parent[0]))
    sys.stdin.read()
    shutil.rmtree(folder, ignore_errors=True)
