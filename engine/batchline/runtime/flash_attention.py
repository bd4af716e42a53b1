"""Attention through flash-attn's two functions. Our kernels only write the cache."""

import math
from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline.runtime.attention import PagedAttention
from batchline.runtime.batch import Group
from batchline.runtime.kernels import Kernels
from batchline.runtime.kv_cache import LayerCache
from batchline_kernels.options import Options


def largest_split_batch(kv_heads: int, sms: int) -> int:
    """The most sequences whose contexts flash-attn 2.8 still splits in a decode.

    It has a program for each sequence and KV head, counts on two programs an SM, and stops
    splitting once they fill four fifths of that.
    """
    return math.ceil(4 * 2 * sms / (5 * kv_heads)) - 1


class FlashFunctions(Protocol):
    """`flash_attn`, or `batchline_kernels.flash_api`."""

    flash_attn_varlen_func: Callable[..., Tensor]
    flash_attn_with_kvcache: Callable[..., Tensor]


class FlashAttention(PagedAttention):
    supported: ClassVar[frozenset[str]] = frozenset({"window"})

    def __init__(
        self,
        flash: FlashFunctions,
        kernels: Kernels,
        cache: LayerCache,
        options: Options,
    ) -> None:
        super().__init__(kernels, cache, options)
        self._flash = flash
        window = options.get("window")
        self._window_size = (-1, -1) if window is None else (window - 1, 0)

    def decode(self, q: Tensor, group: Group) -> Tensor:
        out = self._flash.flash_attn_with_kvcache(
            q=q[:, None],
            k_cache=self.cache.k,
            v_cache=self.cache.v,
            cache_seqlens=group.kv_lens,
            block_table=group.block_table,
            causal=True,
            window_size=self._window_size,
        )
        return out[:, 0]

    def prompt(self, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Tensor:
        return self._varlen(q, k, v, group, cu_seqlens_k=group.cu_seqlens_q, block_table=None)

    def chunk(self, q: Tensor, group: Group) -> Tensor:
        return self._varlen(
            q=q,
            k=self.cache.k,
            v=self.cache.v,
            group=group,
            cu_seqlens_k=F.pad(group.kv_lens.cumsum(0, dtype=torch.int32), (1, 0)),
            block_table=group.block_table,
        )

    def _varlen(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: Group,
        *,
        cu_seqlens_k: Tensor,
        block_table: Tensor | None,
    ) -> Tensor:
        return self._flash.flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=group.cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max(group.host_q_lens or ()),
            max_seqlen_k=max(group.host_kv_lens or ()),
            block_table=block_table,
            causal=True,
            window_size=self._window_size,
        )
