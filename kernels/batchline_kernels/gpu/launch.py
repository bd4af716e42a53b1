"""Turns tensors and options into the argument bundles that the Triton kernels share."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from batchline_kernels.gpu.tiles import HEAD_SIZES, Tile, choose_tile
from batchline_kernels.options import Features, Result

# Longer than any sequence, and small enough to add to a position in int32.
UNBOUNDED = 2**30


class Target(NamedTuple):
    arch: str
    sms: int


class Heads(NamedTuple):
    """Packed (tokens, heads, dim) rows, or a (blocks, block size, heads, dim) cache."""

    data: Tensor
    block_stride: int | None
    token_stride: int
    head_stride: int
    scales: Tensor | None


class Scoring(NamedTuple):
    """Triton specialises on None, so an unused feature leaves no code behind."""

    scale: float
    window: int | None
    lookahead: int | None
    softcap: float | None
    slopes: Tensor | None
    slopes_stride: int | None
    sinks: Tensor | None


class Shape(NamedTuple):
    """Compile-time sizes. Batch size and lengths are never among them."""

    ROWS: int
    KEYS: int
    DIM: int
    PADDED_DIM: int
    GROUP: int
    KV_HEADS: int
    BLOCK_SIZE: int  # 0 for packed keys


def current_target(tensor: Tensor) -> Target:
    if triton.knobs.runtime.interpret:
        return Target("sm_90", 132)  # interpret what an H100 would run
    if tensor.device.type == "cpu":
        raise ValueError(
            "q and the cache are on the CPU: set TRITON_INTERPRET=1 before importing triton to interpret "
            "the kernels, or use batchline_kernels.reference"
        )
    return _describe_device(triton.runtime.driver.active, tensor.device.index)


@cache
def _describe_device(driver: Any, index: int) -> Target:
    target = driver.get_current_target()
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Target(arch, driver.utils.get_device_properties(index)["multiprocessor_count"])


def check_supported(name: str, rows: Tensor, cache: Tensor, target: Target) -> None:
    if rows.dtype == torch.float64:
        raise ValueError(
            f"{name} must be float32, float16 or bfloat16; only the reference takes float64"
        )
    if rows.shape[-1] > HEAD_SIZES[-1]:
        raise ValueError(
            f"{name}'s head size must be at most {HEAD_SIZES[-1]}, got {rows.shape[-1]}"
        )
    if (
        cache.dtype == torch.float8_e4m3fn
        and target.arch.startswith("sm_")
        and int(target.arch[3:]) < 89
    ):
        raise ValueError(
            f"k_cache is FP8, which needs sm_89 or later; on this {target.arch} GPU use INT8"
        )


def heads(tensor: Tensor, scales: Tensor | None = None) -> Heads:
    if tensor.ndim == 4:
        return Heads(tensor, tensor.stride(0), tensor.stride(1), tensor.stride(2), scales)
    tensor = tensor if tensor.stride(2) == 1 else tensor.contiguous()
    return Heads(tensor, None, tensor.stride(0), tensor.stride(1), None)


def indices(tensor: Tensor) -> Tensor:
    return tensor.to(torch.int32).contiguous()


def padded_dim(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


class Launch:
    """One attention call: its tile, its shared kernel arguments and its outputs."""

    def __init__(
        self, kernel: str, q: Tensor, k: Tensor, v: Tensor, features: Features, table_width: int = 0
    ) -> None:
        with torch.cuda.device_of(q):
            self.target = current_target(q)
        check_supported("q", q, k, self.target)
        _, num_heads, dim = q.shape
        tile: Tile = features.tile or choose_tile(kernel, self.target.arch, dim, q.element_size())
        block_size = k.shape[1] if k.ndim == 4 else 0
        if table_width == 1 and block_size > 256 and features.k_scale is None:
            block_size = (
                UNBOUNDED  # a contiguous cache: do not compile again for each of its lengths
            )
        kv_heads = k.shape[-2]
        self.shape = Shape(
            tile.rows, tile.keys, dim, padded_dim(dim), num_heads // kv_heads, kv_heads, block_size
        )
        self.out = q.new_empty(q.shape)
        self.lse = q.new_empty(q.shape[:2], dtype=torch.float32) if features.return_lse else None
        self.arguments = {
            "q": heads(q),
            "k": heads(k, features.k_scale),
            "v": heads(v, features.v_scale),
            "scoring": _scoring(features),
            "S": self.shape,
            "num_warps": tile.warps,
            # Triton shares its stages between the block-id load and the K and V loads that depend on it.
            # With 3, a paged loop waits for each copy as soon as it is issued.
            "num_stages": 2 * tile.stages - 1 if block_size else tile.stages,
        }

    def prefill_grid(self, seqs: int) -> tuple[int]:
        """Enough programs for any lengths with this total: a sequence wastes at most one tile."""
        tiles = len(self.out) * self.shape.GROUP // self.shape.ROWS + seqs
        return (tiles * self.shape.KV_HEADS,)

    def row_tiles(self) -> int:
        return math.ceil(self.shape.GROUP / self.shape.ROWS)

    def result(self) -> Result:
        return self.out if self.lse is None else (self.out, self.lse.T.contiguous())


def _scoring(features: Features) -> Scoring:
    slopes, sinks = (
        None if x is None else x.float().contiguous()
        for x in (features.alibi_slopes, features.sinks)
    )
    window, lookahead = (
        None if x is None else min(x, UNBOUNDED) for x in (features.window, features.lookahead)
    )
    slopes_stride = None if slopes is None else slopes.shape[1] if slopes.ndim == 2 else 0
    softcap = None if features.softcap is None else float(features.softcap)
    return Scoring(float(features.scale), window, lookahead, softcap, slopes, slopes_stride, sinks)
