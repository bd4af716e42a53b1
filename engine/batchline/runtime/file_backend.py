"""A user's kernel file in the engine. What it cannot do becomes an error about the setting."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import cast

import torch

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.kernels import Kernels
from batchline.runtime.kv_cache import QUANTISED_DTYPES
from batchline.spec.layers import AttentionSpec
from batchline.spec.model import ModelSpec
from batchline_kernels.kernel_file import Declined, KernelFile, KernelFileError
from batchline_kernels.verification.caches import Cache
from batchline_kernels.verification.cases import make_case

TRIAL_TOKENS = 3


def load_kernel_file(config: EngineConfig, on_gpu: bool) -> KernelFile:
    try:
        file = KernelFile(config.backend, interpret=not on_gpu)
    except KernelFileError as error:
        raise SettingError(f"backend={error}") from error
    if not _functions_in_use(file, config):
        raise SettingError(
            f"backend={config.backend} would never run: it defines only ragged_prefill, "
            f"and with kv_dtype={config.kv_dtype} prompts go to chunked_prefill"
        )
    return file


def file_kernels(file: KernelFile, default: ModuleType) -> Kernels:
    kernels = file.over(default)
    for name in file.functions:
        setattr(kernels, name, _naming_the_setting(file, getattr(kernels, name)))
    return cast(Kernels, kernels)


def try_on_model(
    file: KernelFile,
    spec: ModelSpec,
    config: EngineConfig,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """One small call for each kind of layer, so that a refusal comes before the weights load."""
    for attention in dict.fromkeys(layer.attention for layer in spec.layers):
        for name in _functions_in_use(file, config):
            with file.watching_for_triton():
                _naming_the_setting(file, _try_layer)(file, name, attention, config, dtype, device)


def _try_layer(
    file: KernelFile,
    name: str,
    attention: AttentionSpec,
    config: EngineConfig,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    case = make_case(
        kernel="chunked_prefill" if name == "write_kv" else name,
        kv_lens=[TRIAL_TOKENS],
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        dim=attention.head_dim,
        block_size=config.block_size,
        dtype=dtype,
        kv_dtype=QUANTISED_DTYPES.get(config.kv_dtype),
        device=str(device),
        window=attention.window,
        sinks=torch.zeros(attention.heads, device=device) if attention.sinks else None,
    )
    backend = cast(ModuleType, file)
    if name != "write_kv":
        case.run(backend)
        return
    cache = Cache(case.k, case.v, case.options.get("k_scale"), case.options.get("v_scale"))
    rows = case.q[:, : attention.kv_heads]
    slots = torch.arange(TRIAL_TOKENS, dtype=torch.int32, device=device)
    cache.write(backend, k=rows, v=rows, slots=slots)


def _functions_in_use(file: KernelFile, config: EngineConfig) -> list[str]:
    prompts_read_cache = config.kv_dtype != "auto"
    return [name for name in file.functions if name != "ragged_prefill" or not prompts_read_cache]


def _naming_the_setting(file: KernelFile, function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        except Declined as declined:
            raise SettingError(
                f"backend={file.path}: {declined.function} declines a call that this model and "
                f"these settings need: {declined.reason}"
            ) from declined

    return call
