"""The GPU that a launch is for, and the inputs that it cannot take."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.driver import DriverBase

from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.options import HEAD_SIZES

FIRST_SM_WITH_FP8 = 89


class Target(NamedTuple):
    arch: str
    sms: int

    def lacks_fp8(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) < FIRST_SM_WITH_FP8


def current_target(tensor: Tensor) -> Target:
    if triton.knobs.runtime.interpret:
        return Target("sm_90", sms=132)  # interpret what an H100 would run
    if tensor.device.type == "cpu" and not emulated_arch():
        raise ValueError(
            "q and the cache are on the CPU: set TRITON_INTERPRET=1 before importing triton to "
            "interpret the kernels or BATCHLINE_EMULATE=sm_90 to emulate them, or use "
            "batchline_kernels.reference"
        )
    return _describe_device(triton.runtime.driver.active, tensor.device.index)


@cache
def _describe_device(driver: DriverBase, index: int) -> Target:
    target = driver.get_current_target()
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    properties = driver.utils.get_device_properties(index)
    return Target(arch, sms=properties["multiprocessor_count"])


def check_supported(name: str, rows: Tensor, cache: Tensor, target: Target) -> None:
    if rows.dtype == torch.float64:
        raise ValueError(
            f"{name} must be float32, float16 or bfloat16; only the reference takes float64"
        )
    dim = rows.shape[-1]
    if dim > HEAD_SIZES[-1]:
        raise ValueError(f"{name}'s head size must be at most {HEAD_SIZES[-1]}, got {dim}")
    if cache.dtype == torch.float8_e4m3fn and target.lacks_fp8():
        raise ValueError(
            f"k_cache is FP8, which needs sm_89 or later; on this {target.arch} GPU use INT8"
        )
