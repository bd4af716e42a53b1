"""The machine that times a real point: what identifies it, and taking turns on its cores."""

import fcntl
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from batchline_lab.results.provenance import processor_model, usable_cores
from batchline_lab.results.versions import Inputs, digest

TUNING_TABLE = "BATCHLINE_TUNING_TABLE"
KERNEL_MODES = ("BATCHLINE_EMULATE", "TRITON_INTERPRET")
RUNTIME_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMBA_", "ATEN_", "ONEDNN_", "DNNL_"),
    *("TORCH_", "PYTORCH_", "TRITON_", "CUDA_", "CUBLAS_", "NVIDIA_TF32_", "NCCL_"),
    *("MALLOC_", "LD_PRELOAD", "PYTHONMALLOC", "PYTHONOPTIMIZE"),
)
# These say where things are. The GPUs that are visible count as part of the machine.
PLACE_SUFFIXES = ("_DIR", "_HOME", "_VISIBLE_DEVICES")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def environment() -> Inputs:
    """Digest the variables that change how kernels run. Call it before libraries add their own."""
    others = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(RUNTIME_PREFIXES)
        and not name.endswith(PLACE_SUFFIXES)
        and name not in KERNEL_MODES
    }
    modes = {name: digest(os.environ.get(name) or None) for name in KERNEL_MODES}
    return modes | {"the libraries' environment variables": digest(others)}


def machine() -> Inputs:
    import torch  # a simulation never loads it

    gpus = [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]
    # Slurm gives each job whichever node is free.
    host = os.environ.get("SLURM_CLUSTER_NAME") or platform.node()
    quota = CPU_QUOTA.read_text() if CPU_QUOTA.exists() else None
    return {
        "the machine": digest([host, processor_model(), gpus]),
        "the number of cores": digest([len(usable_cores()), quota]),
        "the thread count": digest(torch.get_num_threads()),
    }


@contextmanager
def alone_on_its_cores(on_wait: Callable[[], None]) -> Iterator[None]:
    """Wait until no other real point of this user runs on a core that this process may use.

    Each core is one byte of a lock file. Taking them in order rules out a deadlock.
    """
    path = Path(tempfile.gettempdir(), f"batchline-cores-{os.getuid()}.lock")
    with path.open("a") as file:
        has_waited = False
        for core in usable_cores():
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
            except (BlockingIOError, PermissionError):
                if not has_waited:
                    on_wait()
                has_waited = True
                fcntl.lockf(file, fcntl.LOCK_EX, 1, core)
        yield
