"""The other ranks as rank 0 sees them: started, connected, watched and ended."""

import logging
import os
import threading
import time
from contextlib import suppress

from batchline.runtime.ranks.connection import Connection
from batchline.runtime.ranks.job import POLL_S, Job, RankError
from batchline.runtime.ranks.torchrun import Peers
from batchline.runtime.ranks.workers import Workers

TO_LEARN_WHY_S = 2  # a rank's connections close a moment before its process ends


class Team:
    def __init__(self, job: Job, on_gpu: bool, threads: int) -> None:
        self._job = job
        self._process = os.getpid()
        self._on_gpu = on_gpu
        self._followers = range(1, job.config.tensor_parallel)
        self.others = Workers(job, on_gpu, threads) if job.on_one_machine else Peers(job)
        self._connection: Connection | None = None
        self.failure: str | None = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="batchline-ranks", daemon=True)
        self._watcher.start()

    def connect(self) -> Connection:
        """Only once every rank is ready, since connecting cannot be interrupted."""
        store = self.others.store
        while not store.check([f"ready/{rank}" for rank in self._followers]):
            self.check()
            time.sleep(POLL_S)
        store.set("connect", "")
        self._connection = Connection(store, 0, self._job, self._on_gpu)
        return self._connection

    def check(self) -> None:
        if self.failure:
            raise RankError(self.failure)
        if self._closed.is_set():
            raise RankError("the other ranks have been closed")

    def explain(self, error: BaseException) -> RankError:
        """The error of a lost connection, as the failure behind it."""
        self._watcher.join(TO_LEARN_WHY_S)
        self.failure = self.failure or str(error)
        return RankError(self.failure)

    def close(self, between_calls: bool = True) -> None:
        """Otherwise the ranks are not listening, and learn of it from the broken connection."""
        if self._closed.is_set() or os.getpid() != self._process:  # a fork does not own them
            return
        self._closed.set()
        if threading.current_thread() is not self._watcher:  # a collection may run on any thread
            self._watcher.join()
        self.others.kill()  # NCCL's abort may wait for the ranks that are still connected
        if self._connection is not None:
            if between_calls and not self.failure and not self._job.on_one_machine:
                with suppress(RankError):
                    self._connection.send(None)
            self._connection.close()
        self.others.close()

    def _watch(self) -> None:
        while not self._closed.wait(4 * POLL_S):
            if failure := self._stated_failure() or self.others.ended():
                self.failure = f"tensor_parallel={self._job.config.tensor_parallel}: {failure}"
                logging.getLogger("batchline").error(self.failure)
                if self._connection is not None:
                    self.others.kill()
                    self._connection.abort()
                return

    def _stated_failure(self) -> str | None:
        store = self.others.store
        for rank in self._followers:
            if store.check([f"failure/{rank}"]):
                return f"rank {rank} failed: {store.get(f'failure/{rank}').decode()}"
        return None
