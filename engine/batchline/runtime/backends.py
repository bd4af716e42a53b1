"""Chooses the device, the dtype and the attention kernels. Each backend is imported only when chosen."""

import importlib
import importlib.util
import logging
from typing import NamedTuple

import torch

import batchline_kernels
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.model.operations import Operations
from batchline.runtime.attention import Attention, FlashAttention
from batchline.spec.shape import ModelShape
from batchline_kernels.gpu.interpreter import use_interpreter

FLASH_BLOCK_MULTIPLE = 256


class Backend(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype
    attention: Attention
    layers: Operations

    @property
    def interpreted(self) -> bool:
        return self.name == "triton" and self.device.type == "cpu"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"

    def describe(self) -> str:
        note = ", in Triton's interpreter: times are not kernel speeds" if self.interpreted else ""
        return f"backend={self.name} on {self.device_name}, {str(self.dtype).removeprefix('torch.')}{note}"


def choose_backend(config: EngineConfig, shape: ModelShape) -> Backend:
    has_gpu, has_triton = torch.cuda.is_available(), importlib.util.find_spec("triton") is not None
    name = config.backend
    if name == "auto":
        name = "triton" if has_gpu and has_triton else "cpu"
    device = torch.device("cuda" if has_gpu and name != "cpu" else "cpu")
    default_dtype = "bfloat16" if device.type == "cuda" else "float32"
    dtype = getattr(torch, default_dtype if config.dtype == "auto" else config.dtype)

    layers = Operations()
    if name == "cpu" and dtype == torch.float32:
        from batchline.model.cpu_operations import CpuOperations

        layers = CpuOperations()
    if name in ("cpu", "reference"):
        kernels = importlib.import_module(f"batchline_kernels.{name}")
        return Backend(name, device, dtype, Attention(kernels, shape.window), layers)

    if name == "flash":
        check_flash(config, dtype, has_gpu)
    if not has_triton:
        raise SettingError(
            f"backend={name} needs Triton, which is published for Linux only; use backend=cpu"
        )
    if not has_gpu:
        logging.getLogger("batchline").warning(
            "backend=triton found no GPU: interpreting, at seconds per token"
        )
        use_interpreter()
    elif config.kv_dtype == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        raise SettingError("kv_dtype=fp8 needs an sm_89 GPU or later; use kv_dtype=int8")
    attention = Attention(batchline_kernels, shape.window)
    if name == "flash":
        attention = FlashAttention(
            batchline_kernels, shape.window, importlib.import_module("flash_attn")
        )
    return Backend(name, device, dtype, attention, layers)


def check_flash(config: EngineConfig, dtype: torch.dtype, has_gpu: bool) -> None:
    needs = {
        "a CUDA GPU, and none is available": has_gpu,
        f"a block_size that is a multiple of {FLASH_BLOCK_MULTIPLE}": config.block_size
        % FLASH_BLOCK_MULTIPLE
        == 0,
        "dtype float16 or bfloat16, and kv_dtype=auto": dtype.itemsize == 2
        and config.kv_dtype == "auto",
        "flash-attn: install the `flash` extra": importlib.util.find_spec("flash_attn") is not None,
    }
    for need, met in needs.items():
        if not met:
            raise SettingError(f"backend=flash needs {need}")
