"""The other ranks as child processes of this one. They find each other through a file."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import torch
import torch.distributed as dist

from batchline.checks import SettingError
from batchline.runtime.ranks.job import LOST_ANOTHER, Job


class Workers:
    def __init__(self, job: Job, on_gpu: bool, threads: int) -> None:
        count = job.config.tensor_parallel
        pickled = pickle.dumps(job)
        devices = _gpus(count) if on_gpu else [0] * count
        # A TemporaryDirectory would also be removed when a forked child exits.
        self._folder = folder = Path(mkdtemp(prefix="batchline-ranks-"))
        (folder / "job").write_bytes(pickled)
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
        """Names a rank that has ended of itself."""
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


def _gpus(count: int) -> list[int]:
    """Rank 0 keeps the current one."""
    visible = torch.cuda.device_count()
    if visible < count:
        raise SettingError(f"tensor_parallel={count} needs {count} GPUs, but {visible} are visible")
    return [(torch.cuda.current_device() + rank) % visible for rank in range(count)]
