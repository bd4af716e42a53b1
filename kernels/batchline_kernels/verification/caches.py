"""Paged caches that show a stray read: shuffled blocks, and NaN in every slot not yet written."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

INVALID_BLOCK = 2**30  # fills the unused entries of block tables


class Cache(NamedTuple):
    k: Tensor  # (blocks, block size, KV heads, dim)
    v: Tensor
    k_scale: Tensor | None  # (blocks, block size, KV heads), if quantised
    v_scale: Tensor | None

    def write(self, backend: ModuleType, k: Tensor, v: Tensor, slots: Tensor) -> None:
        backend.write_kv(k, v, self.k, self.v, slots, k_scale=self.k_scale, v_scale=self.v_scale)

    def has_the_bits_of(self, other: "Cache") -> bool:
        return all(
            mine is theirs if mine is None or theirs is None else same_bits(mine, theirs)
            for mine, theirs in zip(self, other, strict=True)
        )


class Placement(NamedTuple):
    block_table: Tensor  # (seqs, blocks per sequence)
    slots: Tensor  # the slot of every token, one sequence after another
    num_blocks: int  # in the pool


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors by their bits, so that NaN equals NaN."""
    integers = getattr(torch, f"int{8 * first.element_size()}")
    return torch.equal(first.view(integers), second.view(integers))


def shuffled_blocks(kv_lens: Sequence[int], block_size: int, seed: int = 0) -> Placement:
    """Give each sequence its blocks in a random order. Block 0 and one other stay unused."""
    counts = [math.ceil(length / block_size) for length in kv_lens]
    generator = torch.Generator().manual_seed(seed)
    ids = 1 + torch.randperm(sum(counts) + 1, generator=generator)
    width = max([1, *counts])
    table = torch.full((len(kv_lens), width), INVALID_BLOCK, dtype=torch.int32)
    slots = [torch.empty(0, dtype=torch.int64)]
    for row, blocks, length in zip(table, ids[1:].split(counts), kv_lens, strict=True):
        row[: len(blocks)] = blocks
        block_slots = blocks[:, None] * block_size + torch.arange(block_size)
        slots.append(block_slots.flatten()[:length])
    return Placement(table, torch.cat(slots), num_blocks=len(ids) + 1)


def poisoned_cache(
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    device: str,
    interleaved: bool = False,
    value_dim: int | None = None,
) -> Cache:
    """Return a cache full of NaN. If `interleaved`, blocks of K and V alternate in memory."""
    axis = 1 if interleaved else 0
    fill = torch.nan if dtype.is_floating_point else -128
    both = torch.full((*shape[:axis], 2, *shape[axis:]), fill, dtype=dtype, device=device)
    k, v = both.unbind(axis)
    if value_dim not in (None, shape[3]):
        v = k.new_full((*shape[:3], value_dim), fill)
    if dtype.itemsize > 1:
        return Cache(k, v, k_scale=None, v_scale=None)
    k_scale = torch.full(shape[:3], torch.nan, device=device)
    return Cache(k, v, k_scale, v_scale=k_scale.clone())
