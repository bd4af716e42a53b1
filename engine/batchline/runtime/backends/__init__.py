"""The backends. `backend=NAME` is the class that `NAME_backend.py` here calls `BACKEND`.

Each is imported only when it is chosen. `base.py` has the interface.
"""

import importlib
from importlib.util import find_spec

import torch

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.backends.base import Backend
from batchline.runtime.backends.user_file import FileBackend
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.gpu.tuning_table import chosen_tuning_table


def choose_backend(config: EngineConfig) -> Backend:
    """Return the backend that the settings ask for, on its device and ready to run."""
    has_gpu = torch.cuda.is_available() and not emulated_arch()
    name = config.backend
    if name == "auto" or config.kernel_file:
        name = _gpu_default() if has_gpu and find_spec("triton") else "cpu"
    kind = _backend_class(name)
    on_gpu = has_gpu and kind.supports.gpu
    default_dtype = torch.bfloat16 if on_gpu else torch.float32
    dtype = default_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    backend = kind(config, torch.device("cuda" if on_gpu else "cpu"), dtype)
    backend.start()
    if config.kernel_file:
        backend = FileBackend(default=backend)
    backend.check_settings()
    return backend


def _gpu_default() -> str:
    """Choose Hopper's kernel only if this GPU model's tuning table found it right and faster."""
    is_better = chosen_tuning_table().favours_hopper(torch.cuda.get_device_name())
    return "hopper" if is_better else "triton"


def _backend_class(name: str) -> type[Backend]:
    try:
        kind: type[Backend] = importlib.import_module(f"{__name__}.{name}_backend").BACKEND
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise SettingError(
            f"backend={name} needs Triton, which is published for Linux only; use backend=cpu"
        ) from None
    return kind
