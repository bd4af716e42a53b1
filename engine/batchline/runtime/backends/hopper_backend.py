"""The Triton backend, with prefill on the Gluon kernel for Hopper GPUs."""

import torch

from batchline.checks import SettingError
from batchline.runtime.backends.triton_backend import TritonBackend
from batchline.spec.model import ModelSpec
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.hopper import prefill


class HopperBackend(TritonBackend):
    """It refuses settings under which the Gluon kernel would never run, unless `auto` chose it."""

    name = "hopper"
    prepare_ragged_prefill = staticmethod(prefill.prepare_ragged_prefill)
    prepare_chunked_prefill = staticmethod(prefill.prepare_chunked_prefill)

    def start(self) -> None:
        if self.on_gpu:
            is_hopper = torch.cuda.get_device_capability() == (9, 0)
        else:
            is_hopper = emulated_arch() == "sm_90"
        if not is_hopper:
            raise SettingError(
                "backend=hopper needs an sm_90 GPU, such as an H100, or BATCHLINE_EMULATE=sm_90"
            )
        super().start()

    def check_settings(self) -> None:
        super().check_settings()
        if self.config.backend != self.name:
            return
        if self.dtype.itemsize != 2 or self.config.kv_dtype != "auto":
            raise SettingError("backend=hopper needs dtype float16 or bfloat16, and kv_dtype=auto")
        if self.config.mixed_kernel:
            raise SettingError("mixed_kernel needs backend=triton: it has no Hopper form")
        if self.config.block_size.bit_count() != 1:
            raise SettingError("backend=hopper needs a block_size that is a power of two")

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        if self.config.backend == self.name and spec.latent_attention:
            raise SettingError("backend=hopper lacks latent attention; use backend=triton")
        sizes = {layer.attention.head_dim for layer in spec.layers}
        if self.config.backend == self.name and sizes.isdisjoint(prefill.HEAD_SIZES):
            raise SettingError(f"backend=hopper needs a head size of 64 or 128, not {min(sizes)}")


BACKEND = HopperBackend
