"""What `flash_attn_with_kvcache` does to its cache before attention.

Each of its layouts becomes a paged cache over the same memory, and appended keys may be rotated.
"""

import math
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from batchline_kernels.validation import INDICES, expect

MAX_BLOCKS = 2**31  # block ids are int32


class PagedCache(NamedTuple):
    k: Tensor  # (blocks, block size, KV heads, dim)
    v: Tensor
    table: Tensor  # (batch, blocks per sequence)

    @property
    def capacity(self) -> int:
        """Return how many slots one sequence has."""
        return self.table.shape[1] * self.k.shape[1]

    def slots(self, positions: Tensor) -> Tensor:
        """Return `write_kv`'s slots for `positions`, which is int64 (batch, tokens)."""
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
    """Check a cache and view it as paged. A contiguous one has one long block per sequence."""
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
    """View a contiguous cache as blocks of one slot, with a table that starts after each pad."""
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
    if last_block >= MAX_BLOCKS:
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
    """View a cache as one-slot blocks, even if it is a slice or is stored head by head."""
    return cache.as_strided(
        size=(blocks, 1, *cache.shape[2:]),
        stride=(stride, stride, *cache.stride()[2:]),
    )


class Rotary(NamedTuple):
    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, rather than one element of each half

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate x, (batch, tokens, heads, dim), to `positions`, (batch, tokens) or (batch, 1).

        Elements past the last pair stay as they are. The result is rounded once, from float32.
        """
        pairs = self.cos.shape[1]
        cos = self.cos[positions][:, :, None].float()  # (batch, tokens, 1, pairs)
        sin = self.sin[positions][:, :, None].float()
        layout = "... (pair part)" if self.interleaved else "... (part pair)"
        head_start = x[..., : 2 * pairs].float()
        real, imaginary = rearrange(head_start, f"{layout} -> part ... pair", part=2)
        parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        rotated = rearrange(parts, f"part ... pair -> {layout}")
        return torch.cat([rotated.to(x.dtype), x[..., 2 * pairs :]], dim=-1)


def check_rotary(
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    q: Tensor,
    capacity: int,
) -> Rotary | None:
    """Check the rotary tables against flash-attn's limits. Return None if there are none."""
    if cos is None and sin is None:
        return None
    cos = expect("rotary_cos", cos, ("positions", "rotary size / 2"), (q.dtype,), q)
    sin = expect("rotary_sin", sin, cos.shape, (q.dtype,), q)
    positions, pairs = cos.shape
    rotary_size = 2 * pairs
    head_size = q.shape[-1]
    if rotary_size % 16 or rotary_size > head_size:
        raise ValueError(
            f"rotary_cos rotates {rotary_size} elements, "
            f"which must be a multiple of 16 and at most the head size, {head_size}"
        )
    if positions < capacity:
        raise ValueError(
            f"rotary_cos has {positions} positions, but a sequence's cache has {capacity} slots"
        )
    return Rotary(cos, sin, interleaved)
