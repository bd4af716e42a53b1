"""Attention kernels for continuous batching. Triton is imported when a kernel is first named."""

import importlib
from typing import TYPE_CHECKING

from batchline_kernels.gpu.emulation import emulated_arch, use_emulator

if TYPE_CHECKING:
    from batchline_kernels.gpu.attention.cache_write import write_kv, write_latent
    from batchline_kernels.gpu.attention.chunked_prefill import chunked_prefill
    from batchline_kernels.gpu.attention.latent_decode import latent_decode
    from batchline_kernels.gpu.attention.paged_decode import paged_decode
    from batchline_kernels.gpu.attention.ragged_prefill import ragged_prefill

__all__ = [
    "chunked_prefill",
    "latent_decode",
    "paged_decode",
    "ragged_prefill",
    "write_kv",
    "write_latent",
]

if _arch := emulated_arch():
    use_emulator(_arch)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "cache_write" if name.startswith("write_") else name
    return getattr(importlib.import_module(f"{__name__}.gpu.attention.{module}"), name)
