"""The cache layouts of `flash_attn_with_kvcache`, each as a paged cache over the same memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batchline_kernels.validation import INDICES, expect

MOST_BLOCKS = 2**31  # block ids are int32


class PagedCache(NamedTuple):
    k: Tensor  # (blocks, block size, KV heads, dim)
    v: Tensor
    table: Tensor  # (batch, blocks per sequence)

    @property
    def capacity(self) -> int:
        """The slots of one sequence."""
        return self.table.shape[1] * self.k.shape[1]

    def slots(self, positions: Tensor) -> Tensor:
        """`write_kv`'s slots for `positions`, which is int64 (batch, tokens)."""
        block_size = self.k.shape[1]
        block = self.table.gather(1, positions // block_size).long()
        return (block * block_size + positions % block_size).flatten()


class SlotGrid(NamedTuple):
    """A contiguous cache's two first strides, as multiples of their greatest common divisor."""

    unit: int  # elements
    sequence_step: int
    token_step: int


def as_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
) -> PagedCache:
    """A contiguous cache is a paged one with a single long block per sequence."""
    batch = len(q)
    expect("k_cache", k_cache, ("blocks", "block size", "KV heads", q.shape[3]), (q.dtype,), q)
    expect("v_cache", v_cache, k_cache.shape, (q.dtype,), q)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table")
        table = expect("block_table", block_table, (batch, "blocks per sequence"), INDICES, q)
    elif cache_batch_idx is not None:
        table = expect("cache_batch_idx", cache_batch_idx, (batch,), INDICES, q)[:, None]
    elif len(k_cache) < batch:
        raise ValueError(f"k_cache holds {len(k_cache)} sequences, but q has {batch}")
    else:
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
    return PagedCache(k_cache, v_cache, table)


def without_left_pad(cache: PagedCache, leftpad: Tensor) -> PagedCache:
    """A contiguous cache as blocks of one slot, with a table that starts after each pad."""
    if cache.k.numel() == 0:
        return cache
    k_grid = _slot_grid(cache.k)
    v_grid = _slot_grid(cache.v)
    if k_grid.sequence_step != v_grid.sequence_step or k_grid.token_step != v_grid.token_step:
        raise ValueError(
            "cache_leftpad needs k_cache and v_cache laid out alike, "
            f"got strides {cache.k.stride()} and {cache.v.stride()}"
        )
    last_position = cache.capacity - 1
    last_block = (len(cache.k) - 1) * k_grid.sequence_step + last_position * k_grid.token_step
    if last_block >= MOST_BLOCKS:
        raise ValueError(
            f"cache_leftpad cannot address a k_cache this large with strides {cache.k.stride()}"
        )

    keys = torch.arange(cache.capacity, dtype=torch.int32, device=leftpad.device)
    positions = (leftpad[:, None] + keys).clamp(max=last_position)  # the clamped ones go unread
    return PagedCache(
        k=_single_slots(cache.k, blocks=last_block + 1, stride=k_grid.unit),
        v=_single_slots(cache.v, blocks=last_block + 1, stride=v_grid.unit),
        table=cache.table * k_grid.sequence_step + positions * k_grid.token_step,
    )


def _slot_grid(cache: Tensor) -> SlotGrid:
    # The stride of an axis of one entry is arbitrary.
    sequence_stride = cache.stride(0) if cache.shape[0] > 1 else 0
    token_stride = cache.stride(1) if cache.shape[1] > 1 else 0
    unit = math.gcd(sequence_stride, token_stride) or 1
    return SlotGrid(
        unit=unit,
        sequence_step=sequence_stride // unit,
        token_step=token_stride // unit,
    )


def _single_slots(cache: Tensor, blocks: int, stride: int) -> Tensor:
    """Unlike `view`, this also takes a cache that is a slice, or that is stored head by head."""
    return cache.as_strided(
        size=(blocks, 1, *cache.shape[2:]),
        stride=(stride, stride, *cache.stride()[2:]),
    )
