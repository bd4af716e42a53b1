"""Attention problems with shuffled blocks and NaN in every slot that a kernel must not read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from batchline_kernels import reference

KERNELS = ("ragged_prefill", "chunked_prefill", "paged_decode")
INVALID_BLOCK = 2**30  # fills the unused entries of block tables


@dataclass(frozen=True)
class Case:
    kernel: str
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    arguments: tuple[Tensor, ...]
    options: dict[str, Any]

    def run(self, backend: Any, **options: Any) -> Any:
        """`backend` is a module with the three functions, such as `reference`."""
        return getattr(backend, self.kernel)(*self.arguments, **(self.options | options))

    def in_float64(self) -> "Case":
        dtype = self.arguments[0].dtype
        return replace(
            self, arguments=tuple(x.double() if x.dtype == dtype else x for x in self.arguments)
        )

    def visible_pairs(self) -> int:
        """(query token, key) pairs under a causal mask and the window."""
        window = self.options.get("window") or max(self.kv_lens)
        return sum(
            int(torch.arange(kv_len - q_len + 1, kv_len + 1).clamp(0, window).sum())
            for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True)
        )

    def useful_flops(self) -> int:
        _, heads, dim = self.arguments[0].shape
        return 4 * self.visible_pairs() * heads * dim

    def minimum_bytes(self) -> int:
        """Q and every visible key and value, each read once."""
        q, k = self.arguments[:2]
        window = self.options.get("window") or max(self.kv_lens)
        keys = sum(
            min(kv, window + q_len - 1) for q_len, kv in zip(self.q_lens, self.kv_lens, strict=True)
        )
        return (
            q.numel() * q.element_size() + 2 * keys * k.shape[-2] * k.shape[-1] * k.element_size()
        )


def make_case(
    kernel: str,
    kv_lens: Sequence[int],
    q_lens: Sequence[int] | None = None,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 32,
    block_size: int = 16,
    dtype: torch.dtype = torch.float32,
    kv_dtype: torch.dtype | None = None,
    strided: bool = False,
    device: str = "cpu",
    seed: int = 0,
    **options: Any,
) -> Case:
    """The values depend on the seed and the lengths, not on the block size or the layout."""
    q_lens = (
        [1] * len(kv_lens) if kernel == "paged_decode" else kv_lens if q_lens is None else q_lens
    )
    generator = torch.Generator(device).manual_seed(seed)

    def draw(tokens: int, count: int) -> Tensor:
        rows = torch.randn(tokens, count, dim, generator=generator, device=device).to(dtype)
        if not strided:
            return rows
        fused = rows.new_full((tokens, count + 3, dim), torch.nan)  # a slice of a fused projection
        fused[:, 1 : count + 1] = rows
        return fused[:, 1 : count + 1]

    def integers(values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    q, k, v = draw(sum(q_lens), heads), draw(sum(kv_lens), kv_heads), draw(sum(kv_lens), kv_heads)
    cu_seqlens_q = integers(accumulate(q_lens, initial=0))
    if kernel == "ragged_prefill":
        cu_seqlens_k = integers(accumulate(kv_lens, initial=0))
        return Case(kernel, q_lens, kv_lens, (q, k, v, cu_seqlens_q, cu_seqlens_k), options)

    table, slots, num_blocks = shuffled_blocks(kv_lens, block_size, seed)
    caches, scales = poisoned_cache(
        (num_blocks, block_size, kv_heads, dim), kv_dtype or dtype, device, strided
    )
    reference.write_kv(k, v, *caches, slots.to(device), **scales)
    arguments = (q, *caches, table.to(device), integers(kv_lens))
    offsets = (cu_seqlens_q,) if kernel == "chunked_prefill" else ()
    return Case(kernel, q_lens, kv_lens, arguments + offsets, options | scales)


def shuffled_blocks(
    kv_lens: Sequence[int], block_size: int, seed: int = 0
) -> tuple[Tensor, Tensor, int]:
    """A block table, every token's slot, and the pool's size. Block 0 stays unused."""
    counts = [-(-length // block_size) for length in kv_lens]
    ids = 1 + torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(seed))
    table = torch.full((len(kv_lens), max([1, *counts])), INVALID_BLOCK, dtype=torch.int32)
    slots = [torch.empty(0, dtype=torch.int64)]
    for row, blocks, length in zip(table, ids[1:].split(counts), kv_lens, strict=True):
        row[: len(blocks)] = blocks
        slots.append((blocks[:, None] * block_size + torch.arange(block_size)).flatten()[:length])
    return table, torch.cat(slots), len(ids) + 1


def poisoned_cache(
    shape: tuple[int, int, int, int], dtype: torch.dtype, device: str, interleaved: bool = False
) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
    """K and V caches of NaN, and their scales as keyword options."""
    axis = 1 if interleaved else 0
    fill = torch.nan if dtype.is_floating_point else -128
    k_cache, v_cache = torch.full(
        (*shape[:axis], 2, *shape[axis:]), fill, dtype=dtype, device=device
    ).unbind(axis)
    names = ("k_scale", "v_scale") if dtype.itemsize == 1 else ()
    return (k_cache, v_cache), {
        name: torch.full(shape[:3], torch.nan, device=device) for name in names
    }


def heavy_tailed_lengths(count: int, mean: int, seed: int = 0) -> list[int]:
    """Pareto(1.5) lengths with about this mean, clipped at 32 times it."""
    draws = torch.rand(count, generator=torch.Generator().manual_seed(seed)) ** (-1 / 1.5)
    return [int(length) for length in (draws * mean / 2.8).clamp(1, 32 * mean)]


def shape_only_case(
    kernel: str, kv_lens: Sequence[int], q_lens: Sequence[int] | None = None, **shape: Any
) -> Case:
    """A case on the "meta" device, for offline compilation. Reading any of its tensors raises."""
    case = make_case(kernel, kv_lens, q_lens, **shape)
    options = {
        name: x.to("meta") if isinstance(x, Tensor) else x for name, x in case.options.items()
    }
    return replace(case, arguments=tuple(x.to("meta") for x in case.arguments), options=options)
