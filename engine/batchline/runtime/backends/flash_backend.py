"""The Triton backend with flash-attn's attention, so that a comparison is of attention alone."""

import importlib
import math
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.checks import SettingError
from batchline.runtime.backends.base import PagedLayer, Supports
from batchline.runtime.backends.triton_backend import TritonBackend
from batchline.runtime.batch import Batch, Group
from batchline.spec.model import ModelSpec

BLOCK_MULTIPLE = 256
MAX_HEAD_SIZE = 256


class FlashBackend(TritonBackend):
    name = "flash"
    supports = Supports(
        options=frozenset({"window"}), trees=False, cascade=False, latent=False, sparse=False
    )

    @cached_property
    def flash(self) -> Any:
        return importlib.import_module("flash_attn")

    def start(self) -> None:
        if not self.on_gpu:
            raise SettingError("backend=flash needs a CUDA GPU, and none is available")
        if self.config.block_size % BLOCK_MULTIPLE:
            raise SettingError(
                f"backend=flash needs a block_size that is a multiple of {BLOCK_MULTIPLE}"
            )
        if self.dtype.itemsize != 2 or self.config.kv_dtype != "auto":
            raise SettingError("backend=flash needs dtype float16 or bfloat16, and kv_dtype=auto")
        if not find_spec("flash_attn"):
            raise SettingError(
                "backend=flash needs flash-attn: pip install --no-build-isolation flash-attn"
            )
        _ = self.flash  # a broken build fails here, before the weights load

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        size = max(layer.attention.head_dim for layer in spec.layers)
        if size > MAX_HEAD_SIZE:
            raise SettingError(f"backend=flash needs head sizes up to {MAX_HEAD_SIZE}, not {size}")

    def max_width_split_batch(self, spec: ModelSpec) -> int:
        """Return the most decodes that flash-attn 2.8 still splits.

        It has a program for each sequence and KV head, counts on two programs an SM, and stops
        splitting once they fill four fifths of that.
        """
        kv_heads = min(layer.attention.kv_heads for layer in spec.layers)
        sms: int = torch.cuda.get_device_properties(self.device).multi_processor_count
        return math.ceil(4 * 2 * sms / (5 * kv_heads)) - 1

    def prepare(self, layer: PagedLayer, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Any:
        """Return the chunks' `cu_seqlens_k`."""
        return batch.chunks and F.pad(batch.chunks.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))

    def attend(
        self, layer: PagedLayer, batch: Batch, prepared: Any, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        cache = layer.cache
        window_size = (-1, -1) if layer.window is None else (layer.window - 1, 0)

        def varlen(group: Group, **keys: Tensor) -> Any:
            return self.flash.flash_attn_varlen_func(
                q=q[group.rows],
                cu_seqlens_q=group.cu_seqlens_q,
                max_seqlen_q=max(group.host_q_lens or ()),
                max_seqlen_k=max(group.host_kv_lens or ()),
                causal=True,
                window_size=window_size,
                **keys,
            )

        parts: list[Tensor] = []
        if group := batch.decodes:
            out = self.flash.flash_attn_with_kvcache(
                q=q[group.rows, None],
                k_cache=cache.k,
                v_cache=cache.v,
                cache_seqlens=group.kv_lens,
                block_table=group.block_table,
                causal=True,
                window_size=window_size,
            )
            parts.append(out[:, 0])
        if group := batch.prompts:
            rows = group.rows
            parts.append(varlen(group, k=k[rows], v=v[rows], cu_seqlens_k=group.cu_seqlens_q))
        if group := batch.chunks:
            table = group.block_table
            parts.append(
                varlen(group, k=cache.k, v=cache.v, cu_seqlens_k=prepared, block_table=table)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)


BACKEND = FlashBackend
