"""Sends each group of a batch to its kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.runtime.batch import Batch, Group
from batchline.runtime.kv_cache import LayerCache


class Attention:
    """`kernels` is batchline_kernels, or its `cpu` or `reference` twin."""

    def __init__(self, kernels: Any, window: int | None) -> None:
        self.kernels, self.window = kernels, window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        self.kernels.write_kv(k, v, cache.k, cache.v, batch.slots, **cache.scales)
        parts = []
        if group := batch.decodes:
            parts.append(self.decode(q[group.rows], cache, group))
        if group := batch.prompts:
            parts.append(self.prompt(q[group.rows], k[group.rows], v[group.rows], group))
        if group := batch.chunks:
            parts.append(self.chunk(q[group.rows], cache, group))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def decode(self, q: Tensor, cache: LayerCache, group: Group) -> Any:
        context = (cache.k, cache.v, group.block_table, group.kv_lens)
        return self.kernels.paged_decode(
            q, *context, window=self.window, host_kv_lens=group.host_kv_lens, **cache.scales
        )

    def prompt(self, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Any:
        return self.kernels.ragged_prefill(q, k, v, group.cu_seqlens_q, window=self.window)

    def chunk(self, q: Tensor, cache: LayerCache, group: Group) -> Any:
        context = (cache.k, cache.v, group.block_table, group.kv_lens)
        return self.kernels.chunked_prefill(
            q, *context, group.cu_seqlens_q, window=self.window, **cache.scales
        )


class FlashAttention(Attention):
    """`flash` is flash_attn, or anything with its two functions. `kernels` only writes the cache."""

    def __init__(self, kernels: Any, window: int | None, flash: Any) -> None:
        super().__init__(kernels, window)
        self.flash = flash
        self.mask = {"causal": True, "window_size": (-1, -1) if window is None else (window - 1, 0)}

    def decode(self, q: Tensor, cache: LayerCache, group: Group) -> Any:
        layout = {"cache_seqlens": group.kv_lens, "block_table": group.block_table}
        return self.flash.flash_attn_with_kvcache(
            q[:, None], cache.k, cache.v, **layout, **self.mask
        )[:, 0]

    def prompt(self, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Any:
        return self._varlen(q, k, v, group, group.cu_seqlens_q, None)

    def chunk(self, q: Tensor, cache: LayerCache, group: Group) -> Any:
        cu_seqlens_k = F.pad(group.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        return self._varlen(q, cache.k, cache.v, group, cu_seqlens_k, group.block_table)

    def _varlen(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: Group,
        cu_seqlens_k: Tensor,
        table: Tensor | None,
    ) -> Any:
        lengths = (
            group.cu_seqlens_q,
            cu_seqlens_k,
            max(group.host_q_lens or ()),
            max(group.host_kv_lens or ()),
        )
        return self.flash.flash_attn_varlen_func(q, k, v, *lengths, block_table=table, **self.mask)
