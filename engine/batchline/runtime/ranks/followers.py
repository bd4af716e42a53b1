"""The other ranks as rank 0 sees them: started, connected, watched and ended."""

import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import torch
import torch.distributed as dist

from batchline.checks import SettingError
from batchline.runtime.ranks import LOST_ANOTHER, POLL_S, RankError, RankSetup
from batchline.runtime.ranks.connection import Connection
from batchline.runtime.ranks.worker import shared_store, store_of_engine

TO_LEARN_WHY_S = 2  # a rank's connections close a moment before its process ends


class Followers:
    def __init__(self, setup: RankSetup, on_gpu: bool, threads: int) -> None:
        self._setup = setup
        self._process = os.getpid()
        self._on_gpu = on_gpu
        self._ranks = range(1, setup.config.tensor_parallel)
        self.launcher = Workers(setup, on_gpu, threads) if setup.on_one_machine else Peers(setup)
        self._connection: Connection | None = None
        self.failure: str | None = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="batchline-ranks", daemon=True)
        self._watcher.start()

    def connect(self) -> Connection:
        """Wait until every rank is ready and then connect, since that cannot be interrupted."""
        store = self.launcher.store
        while not store.check([f"ready/{rank}" for rank in self._ranks]):
            self.check()
            time.sleep(POLL_S)
        store.set("connect", "")
        self._connection = Connection(store, 0, self._setup, self._on_gpu)
        return self._connection

    def check(self) -> None:
        if self.failure:
            raise RankError(self.failure)
        if self._closed.is_set():
            raise RankError("the other ranks have been closed")

    def explain(self, error: BaseException) -> RankError:
        """Return the failure that lies behind the error of a lost connection."""
        self._watcher.join(TO_LEARN_WHY_S)
        self.failure = self.failure or str(error)
        return RankError(self.failure)

    def close(self, between_calls: bool = True) -> None:
        """End the ranks. Within a call they are not listening, and see only a broken connection."""
        if self._closed.is_set() or os.getpid() != self._process:  # a fork does not own them
            return
        self._closed.set()
        if threading.current_thread() is not self._watcher:  # a collection may run on any thread
            self._watcher.join()
        self.launcher.kill()  # NCCL's abort may wait for the ranks that are still connected
        if self._connection is not None:
            if between_calls and not self.failure and not self._setup.on_one_machine:
                with suppress(RankError):
                    self._connection.send(None)
            self._connection.close()
        self.launcher.close()

    def _watch(self) -> None:
        while not self._closed.wait(4 * POLL_S):
            if failure := self._stated_failure() or self.launcher.ended():
                self.failure = f"tensor_parallel={self._setup.config.tensor_parallel}: {failure}"
                logging.getLogger("batchline").error(self.failure)
                if self._connection is not None:
                    self.launcher.kill()
                    self._connection.abort()
                return

    def _stated_failure(self) -> str | None:
        store = self.launcher.store
        for rank in self._ranks:
            if store.check([f"failure/{rank}"]):
                return f"rank {rank} failed: {store.get(f'failure/{rank}').decode()}"
        return None


class Workers:
    """The other ranks as child processes of this one. They find each other through a file."""

    def __init__(self, setup: RankSetup, on_gpu: bool, threads: int) -> None:
        count = setup.config.tensor_parallel
        pickled = pickle.dumps(setup)
        devices = _gpus(count) if on_gpu else [0] * count
        # A TemporaryDirectory would also be removed when a forked child exits.
        self._folder = folder = Path(mkdtemp(prefix="batchline-ranks-"))
        (folder / "setup").write_bytes(pickled)
        self.store: dist.Store = dist.FileStore(str(folder / "store"))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(threads),
        }
        command = [sys.executable, "-P", "-m", "batchline.runtime.ranks.worker", str(folder)]
        self.processes = {
            rank: subprocess.Popen(
                [*command, str(rank), str(devices[rank]), str(os.getpid())],
                env=environment,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for rank 0, which may have steps to finish
            )
            for rank in range(1, count)
        }

    def ended(self) -> str | None:
        """Describe a rank that has ended by itself, if there is one."""
        for rank, process in self.processes.items():
            status = process.poll()
            if status not in (None, LOST_ANOTHER):
                how = f"exited with status {status}"
                if status is not None and status < 0:
                    how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
                return f"rank {rank} (process {process.pid}) {how}"
        return None

    def kill(self) -> None:
        """End the processes, which hold nothing that needs saving."""
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()

    def close(self) -> None:
        del self.store
        shutil.rmtree(self._folder, ignore_errors=True)


class Peers:
    """The other ranks as processes that torchrun watches and ends. It stands in for `Workers`."""

    def __init__(self, setup: RankSetup) -> None:
        ranks = setup.config.tensor_parallel
        started = int(os.environ["WORLD_SIZE"])
        if ranks > started:
            raise SettingError(f"tensor_parallel={ranks}, but torchrun started {started} processes")
        self._shared = shared_store()
        if self._shared.check(["in use"]):
            raise SettingError(
                "torchrun's ranks follow one engine at a time: close the other first"
            )
        self._shared.set("in use", "")
        self.store = store_of_engine(self._shared, self._shared.add("engines", 1))
        self.store.set("setup", pickle.dumps(setup))  # type: ignore[arg-type]

    def ended(self) -> str | None:
        return None

    def kill(self) -> None:
        """Leave them running, since they go on to serve the next engine."""

    def close(self) -> None:
        self.store.set("called off", "")
        self._shared.delete_key("in use")


def _gpus(count: int) -> list[int]:
    """Return each rank's GPU. Rank 0 keeps the current one."""
    visible = torch.cuda.device_count()
    if visible < count:
        raise SettingError(f"tensor_parallel={count} needs {count} GPUs, but {visible} are visible")
    return [(torch.cuda.current_device() + rank) % visible for rank in range(count)]
