"""Chooses the device, the dtype and the kernels. Each backend is imported only when chosen."""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

import batchline_kernels
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.model.operations import Operations
from batchline.runtime.attention import PagedAttention
from batchline.runtime.cache_writer import CacheWriter, TwoPassWriter
from batchline.runtime.file_backend import file_kernels, load_kernel_file
from batchline.runtime.flash_attention import FlashAttention, FlashFunctions
from batchline.runtime.kernels import Kernels
from batchline.runtime.kv_cache import LayerCache
from batchline.runtime.stream import Routing
from batchline_kernels import reference
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.gpu.interpreter import use_interpreter
from batchline_kernels.kernel_file import KernelFile
from batchline_kernels.options import Options

FLASH_BLOCK_MULTIPLE = 256
INTERPRETED_TILE_ELEMENTS = 2**16  # of the fused kernels: the interpreter's cost is per program

# Builds one layer's attention, or refuses an option that the backend does not list.
MakeAttention = Callable[[LayerCache, Options], PagedAttention]
# From one layer's cache, and how many query heads it has.
MakeWriter = Callable[[LayerCache, int], CacheWriter]


class Backend(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype
    attention: MakeAttention
    writer: MakeWriter
    operations: Operations
    routing: Routing
    graphs_prefills: bool = False  # its prefill needs no lengths on the host
    runs_trees: bool = True  # it takes a group's `parents`
    file: KernelFile | None = None
    fuses_layers: bool = False  # it runs them through `CpuForward`

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def gpu_stand_in(self) -> str | None:
        """Return what runs its Triton kernels on the CPU, if anything does."""
        uses_triton = self.file.uses_triton if self.file else self.name == "triton"
        if self.device.type != "cpu" or not uses_triton:
            return None
        return "emulator" if emulated_arch() else "interpreter"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        where = f"the {emulated_arch()} emulator" if emulated_arch() else "Triton's interpreter"
        note = f", in {where}: times are not kernel speeds" if self.gpu_stand_in else ""
        return f"backend={self.name} on {self.device_name}, {dtype}{note}"


def choose_backend(config: EngineConfig) -> Backend:
    has_gpu = torch.cuda.is_available() and not emulated_arch()
    name = config.backend
    if name == "auto":
        name = "triton" if has_gpu and _is_installed("triton") else "cpu"
    on_gpu = has_gpu and name != "cpu"
    default_dtype = torch.bfloat16 if on_gpu else torch.float32
    dtype = default_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    device = torch.device("cuda" if on_gpu else "cpu")
    if config.mixed_kernel and name != "triton":
        raise SettingError(f"mixed_kernel needs backend=triton, but the backend is {name}")

    if config.kernel_file:
        return _with_file(choose_backend(replace(config, backend="auto")), config)
    if name == "reference":
        return _plain_backend(name, config, device, dtype, reference, Operations())
    if name == "cpu":
        from batchline.model.cpu_operations import CpuOperations
        from batchline_kernels import cpu

        plain = _plain_backend(name, config, device, dtype, cpu, CpuOperations())
        return plain._replace(fuses_layers=True)
    if name == "flash":
        check_flash(config, dtype, has_gpu)
    _prepare_triton(name, config, has_gpu)
    backend = triton_backend(config, device, dtype)
    if name == "flash":
        return with_flash(backend, cast(FlashFunctions, importlib.import_module("flash_attn")))
    return backend


def triton_backend(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    from batchline.model.triton_operations import TritonOperations
    from batchline.runtime.triton_attention import TritonAttention
    from batchline_kernels.gpu.rotate_and_store import RotateAndStore
    from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS

    interpreted = device.type == "cpu" and not emulated_arch()
    tile_elements = INTERPRETED_TILE_ELEMENTS if interpreted else ROW_TILE_ELEMENTS
    return Backend(
        name="triton",
        device=device,
        dtype=dtype,
        attention=TritonAttention,
        writer=lambda cache, heads: RotateAndStore(*cache, heads, tile_elements),
        operations=TritonOperations(tile_elements),
        routing=Routing(
            prompts_read_cache=config.kv_dtype != "auto",
            prompts_join_chunks=True,
            one_launch=config.mixed_kernel,
        ),
        graphs_prefills=True,
    )


def with_flash(backend: Backend, flash: FlashFunctions) -> Backend:
    """Only attention differs from the Triton backend, so a comparison is of attention alone."""
    attention = partial(FlashAttention, flash, batchline_kernels)
    return backend._replace(
        name="flash", attention=attention, graphs_prefills=False, runs_trees=False
    )


def _with_file(default: Backend, config: EngineConfig) -> Backend:
    """Everything that the file does not define stays the default backend's, fused or not."""
    file = load_kernel_file(config, default.on_gpu)
    rest = "batchline_kernels" if default.name == "triton" else "batchline_kernels.cpu"
    kernels = file_kernels(file, importlib.import_module(rest))
    backend = _plain_backend(
        config.backend, config, default.device, default.dtype, kernels, default.operations
    )
    writer = backend.writer if "write_kv" in file.functions else default.writer
    return backend._replace(
        writer=writer, runs_trees=not file.lacks_trees, file=file, fuses_layers=default.fuses_layers
    )


def check_flash(config: EngineConfig, dtype: torch.dtype, has_gpu: bool) -> None:
    if not has_gpu:
        raise SettingError("backend=flash needs a CUDA GPU, and none is available")
    if config.block_size % FLASH_BLOCK_MULTIPLE:
        raise SettingError(
            f"backend=flash needs a block_size that is a multiple of {FLASH_BLOCK_MULTIPLE}"
        )
    if dtype.itemsize != 2 or config.kv_dtype != "auto":
        raise SettingError("backend=flash needs dtype float16 or bfloat16, and kv_dtype=auto")
    if not _is_installed("flash_attn"):
        raise SettingError(
            "backend=flash needs flash-attn: pip install --no-build-isolation flash-attn"
        )


def _plain_backend(
    name: str,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    operations: Operations,
) -> Backend:
    """One that calls the four public kernel functions."""
    return Backend(
        name=name,
        device=device,
        dtype=dtype,
        attention=partial(PagedAttention, kernels),
        writer=partial(TwoPassWriter, operations, kernels),
        operations=operations,
        routing=Routing(prompts_read_cache=config.kv_dtype != "auto"),
    )


def _prepare_triton(name: str, config: EngineConfig, has_gpu: bool) -> None:
    if not _is_installed("triton"):
        raise SettingError(
            f"backend={name} needs Triton, which is published for Linux only; use backend=cpu"
        )
    logger = logging.getLogger("batchline")
    if arch := emulated_arch():
        logger.warning(f"backend=triton is emulating {arch}, at seconds per token")
    elif not has_gpu:
        logger.warning("backend=triton found no GPU: interpreting, at seconds per token")
        use_interpreter()
    lacks_fp8 = torch.cuda.get_device_capability() < (8, 9) if has_gpu else arch == "sm_80"
    if config.kv_dtype == "fp8" and lacks_fp8:
        raise SettingError("kv_dtype=fp8 needs an sm_89 GPU or later; use kv_dtype=int8")


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
