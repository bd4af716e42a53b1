"""What a kernel is launched with: its arguments, its grid, and how a program reads both.

Triton flattens a NamedTuple into its fields, so a record costs nothing on the device. It also
specialises on None, so an unused feature leaves no code behind.

In comments, (tokens, heads) is the shape of a tensor and [BLOCK_M, BLOCK_N] that of a tile.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.tiles import (
    EDGE_N,
    check_supported,
    choose_tile,
    current_target,
    padded_dim,
)
from batchline_kernels.options import LATENT, UNBOUNDED, Features, Result, is_triton_function

LONGEST_PAGE = 256  # a sequence's only block, if longer than this, is taken for an unpaged cache


class Shape(NamedTuple):
    """The compile-time sizes, always named `S`. Batch size and lengths are never among them."""

    BLOCK_M: int  # rows of a tile, each a (token, head) pair
    HEAD_DIM: int  # of Q and K
    VALUE_DIM: int  # of V and the output
    GROUP: int = 1  # query heads per KV head
    KV_HEADS: int = 1
    BLOCK_SIZE: int = 0  # tokens in a cache block; 0 for packed keys
    BLOCK_N: int = 0  # keys of a tile
    EDGE_N: int = 0  # keys of a tile that needs a mask
    # A tile's sides are powers of two, so a head of 192 or 576 is read as two tiles and not padded.
    TAIL_DIM: int = 0  # the size of the second
    V_IN_K: bool = False  # in a latent cache, each value is the first of those two tiles of its key


class StridedTensor(NamedTuple):
    """Packed (tokens, heads, dim) rows, or a (blocks, block size, heads, dim) cache."""

    data: Tensor
    block_stride: int | None  # None for packed rows
    token_stride: int
    head_stride: int
    scales: Tensor | None  # (blocks, block size, heads), for a quantised cache

    def holding(self, data: Tensor, scales: Tensor | None = None) -> "StridedTensor":
        """Return the same strides with another layer's tensors."""
        return StridedTensor(data, self.block_stride, self.token_stride, self.head_stride, scales)


class Scoring(NamedTuple):
    """How a product of a query and a key becomes a score, and which keys a query sees."""

    scale: float
    window: int | None
    lookahead: int | None  # 0 is causal, and None sees every later key
    softcap: float | None
    slopes: Tensor | None
    slopes_stride: int | None  # between sequences
    sinks: Tensor | None
    score_mod: tl.constexpr | None  # a jit function, which is inlined


class Operands(NamedTuple):
    """The arguments that every attention kernel takes, and that differ from layer to layer."""

    out: Tensor  # contiguous (tokens, heads, VALUE_DIM)
    lse: Tensor | None  # (tokens, heads)
    q: StridedTensor
    k: StridedTensor
    v: StridedTensor | None  # None if each value is the first part of its key
    scoring: Scoring


class Prepared(NamedTuple):
    """An attention call that is checked, tiled and split once, and launched for each layer.

    It checks nothing again. Each layer's tensors must have the shapes, strides and dtypes of those
    that it was prepared with, and be on the current device.
    """

    first: Operands  # those that it was prepared with
    attend: Callable[..., object] | None = None  # takes the operands; None if there is no query
    merge: Callable[..., object] | None = None  # takes `out` and `lse`

    def __call__(
        self,
        out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        sinks: Tensor | None = None,  # float32
    ) -> None:
        first = self.first
        operands = Operands(
            out=out,
            lse=first.lse,  # each layer overwrites it
            q=first.q.holding(q),
            k=first.k.holding(k, k_scale),
            v=None if v is None or first.v is None else first.v.holding(v, v_scale),
            scoring=first.scoring if sinks is None else first.scoring._replace(sinks=sinks),
        )
        self.launch(operands)

    def launch(self, operands: Operands) -> None:
        if self.attend:
            self.attend(**operands._asdict())
        if self.merge:
            self.merge(out=operands.out, lse=operands.lse)

    def run_once(self) -> Result:
        """Launch on the tensors that the call was prepared with, and return its result."""
        out, lse, *_ = self.first
        with torch.cuda.device_of(out):
            self.launch(self.first)
        return out if lse is None else (out, lse.T.contiguous())


class Launch:
    """One attention call's tile, compile-time sizes and operands. It allocates the outputs."""

    def __init__(
        self,
        kernel: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        features: Features,
        one_block: bool = False,  # each sequence has one, so the cache may be an unpaged one
    ) -> None:
        self.target = current_target(q)
        self.tokens, heads, dim = q.shape
        value_dim = v.shape[-1]
        tail_dim = dim - value_dim if kernel == LATENT else _tail_dim(dim)
        check_supported("q", q, k, self.target, max(dim - tail_dim, tail_dim, value_dim))
        kv_heads = k.shape[-2]
        self.features = features
        self.block_size = k.shape[1] if k.ndim == 4 else 0
        is_unpaged = one_block and self.block_size > LONGEST_PAGE and features.k_scale is None
        self.tile = features.tile or choose_tile(
            kernel,
            arch=self.target.arch,
            # Most of a tile's registers hold its output, so a K with a small tail needs no more.
            head_dim=max(dim - tail_dim if value_dim <= 128 else dim, value_dim),
            element_bytes=q.element_size(),
            lean=dim == value_dim and _is_lean(dim, self.block_size, features),
        )
        self.shape = Shape(
            BLOCK_M=self.tile.rows,
            HEAD_DIM=dim,
            VALUE_DIM=value_dim,
            GROUP=heads // kv_heads,
            KV_HEADS=kv_heads,
            # An unpaged cache would otherwise compile again for each of its lengths.
            BLOCK_SIZE=UNBOUNDED if is_unpaged else self.block_size,
            BLOCK_N=self.tile.keys,
            EDGE_N=self.tile.keys if kernel.endswith("decode") else min(self.tile.keys, EDGE_N),
            TAIL_DIM=tail_dim,
            V_IN_K=kernel == LATENT,
        )
        values = _with_constant_strides(as_strided(v, features.v_scale), self.shape)
        self.operands = Operands(
            out=q.new_empty((self.tokens, heads, value_dim)),
            lse=q.new_empty(q.shape[:2], dtype=torch.float32) if features.return_lse else None,
            q=as_strided(q),
            k=_with_constant_strides(as_strided(k, features.k_scale), self.shape),
            v=None if kernel == LATENT else values,
            scoring=_scoring(features),
        )

    def prefill_tiles(self, seqs: int) -> int:
        """Return enough query tiles for any lengths with this total. A sequence wastes one."""
        return self.tokens * self.shape.GROUP // self.shape.BLOCK_M + seqs

    def bind(
        self, kernel: triton.JITFunction, programs: int, **arguments: object
    ) -> Callable[..., object]:
        """Return the kernel's launch with every argument but the operands."""
        # Triton shares its stages between the block-id load and the K and V loads that depend on
        # it. With 3, a paged loop waits for each copy as soon as it is issued.
        stages = 2 * self.tile.stages - 1 if self.block_size else self.tile.stages
        return partial(
            kernel[(programs,)],
            **arguments,
            S=self.shape,
            num_warps=self.tile.warps,
            num_stages=stages,
            enable_fp_fusion=True,
        )


def as_strided(tensor: Tensor, scales: Tensor | None = None) -> StridedTensor:
    is_cache = tensor.ndim == 4
    if not is_cache and tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    return StridedTensor(
        data=tensor,
        block_stride=tensor.stride(0) if is_cache else None,
        token_stride=tensor.stride(-3),
        head_stride=tensor.stride(-2),
        scales=scales,
    )


def as_indices(tensor: Tensor) -> Tensor:
    return tensor.to(torch.int32).contiguous()


def _with_constant_strides(x: StridedTensor, shape: Shape) -> StridedTensor:
    """Constant strides make addresses cheap. A model has one layout, so it compiles once."""
    x = x._replace(token_stride=tl.constexpr(x.token_stride))
    if shape.BLOCK_SIZE in (0, UNBOUNDED):  # an unpaged cache's stride follows its length
        return x
    return x._replace(block_stride=tl.constexpr(x.block_stride))


def _tail_dim(dim: int) -> int:
    """Return what a large head has past a power of two, if padding it would add a third."""
    main = padded_dim(dim) // 2
    return dim - main if 128 < dim <= min(main + main // 2, 512) else 0


def _is_lean(dim: int, block_size: int, features: Features) -> bool:
    """Return whether the loop needs no registers beyond those of plain attention."""
    extras = (features.softcap, features.alibi_slopes, features.score_mod, features.k_scale)
    has_cheap_addresses = block_size & (block_size - 1) == 0 and dim == padded_dim(dim)
    return has_cheap_addresses and all(extra is None for extra in extras)


def _scoring(features: Features) -> Scoring:
    slopes = features.alibi_slopes
    slopes_stride = None
    if slopes is not None:
        slopes_stride = slopes.shape[1] if slopes.ndim == 2 else 0
    if features.score_mod is not None and not is_triton_function(features.score_mod):
        raise ValueError("score_mod must be a triton.jit function for the Triton kernels")
    return Scoring(
        scale=float(features.scale),
        window=features.window and min(features.window, UNBOUNDED),
        lookahead=features.lookahead and min(features.lookahead, UNBOUNDED),
        softcap=features.softcap and float(features.softcap),
        slopes=None if slopes is None else slopes.float().contiguous(),
        slopes_stride=slopes_stride,
        sinks=None if features.sinks is None else features.sinks.float().contiguous(),
        score_mod=features.score_mod and tl.constexpr(features.score_mod),
    )


# The device's half. A program finds its query tile from the true lengths, which the host may not
# know. These functions take one tile's number, or a tensor of them.


class QueryTile(NamedTuple):
    """BLOCK_M (token, query head) pairs of one sequence. A token's heads are adjacent rows."""

    seq: tl.tensor
    q_start: tl.tensor  # the sequence's first token in q
    q_len: tl.tensor
    first_row: tl.tensor  # among the sequence's pairs of one KV head


@triton.jit
def find_decode_tile(number, S: tl.constexpr):
    """A sequence has one tile, unless a KV head has more than BLOCK_M query heads."""
    TILES_EACH: tl.constexpr = (S.GROUP + S.BLOCK_M - 1) // S.BLOCK_M
    seq = number // TILES_EACH
    first_row = number % TILES_EACH * S.BLOCK_M
    return QueryTile(seq, q_start=seq, q_len=seq * 0 + 1, first_row=first_row)


@triton.jit
def find_tile(number, num_tiles, cu_seqlens_q, num_seqs, S: tl.constexpr):
    """Find a tile of either kind. `cu_seqlens_q` is None for decode."""
    if cu_seqlens_q is None:
        tile = find_decode_tile(number, S)
    else:
        tile = find_prefill_tile(number, num_tiles, cu_seqlens_q, num_seqs, S)
    return tile


@triton.jit
def find_prefill_tile(number, num_tiles, cu_seqlens_q, num_seqs, S: tl.constexpr):
    """Tiles are numbered last first, because a causal sequence's last tiles have the most keys."""
    tile = num_tiles - 1 - number
    seq = tile * 0
    candidates = num_seqs  # a binary search, among those from `seq` on
    while candidates > 1:
        middle = seq + candidates // 2
        seq = tl.where(_first_tile(cu_seqlens_q, middle, S) <= tile, middle, seq)
        candidates -= candidates // 2
    q_start = tl.load(cu_seqlens_q + seq)
    return QueryTile(
        seq=seq,
        q_start=q_start,
        q_len=tl.load(cu_seqlens_q + seq + 1) - q_start,
        first_row=(tile - _first_tile(cu_seqlens_q, seq, S)) * S.BLOCK_M,
    )


@triton.jit
def _first_tile(cu_seqlens_q, seq, S: tl.constexpr):
    """Leave each sequence enough tiles whatever the lengths, and at most one too many."""
    # Under a CUDA graph the offsets begin after the step's decodes, and not at zero.
    earlier_tokens = tl.load(cu_seqlens_q + seq) - tl.load(cu_seqlens_q)
    return earlier_tokens * S.GROUP // S.BLOCK_M + seq


@triton.jit
def live_rows(tile, S: tl.constexpr):
    """Return how many of the tile's rows hold a query: zero or less for a surplus tile."""
    return tl.minimum(tile.q_len * S.GROUP - tile.first_row, S.BLOCK_M)


@triton.jit
def unpack_rows(row, kv_head, S: tl.constexpr):
    """Return each row's token within its sequence, and its query head."""
    return row // S.GROUP, kv_head * S.GROUP + row % S.GROUP


@triton.jit
def locate(x, block, token, head):
    """Return the address of each head vector. Indices become int64 before they meet a stride."""
    offset = token.to(tl.int64) * x.token_stride + head.to(tl.int64) * x.head_stride
    if x.block_stride is not None:
        offset += block.to(tl.int64) * x.block_stride
    return x.data + offset


padded = triton.constexpr_function(padded_dim)


@triton.jit
def load_vectors(starts, live, DIM: tl.constexpr):
    return load_tile(starts[:, None] + tl.arange(0, padded(DIM))[None, :], live, DIM)


@triton.jit
def load_tile(addresses, live, DIM: tl.constexpr):
    """Load [rows, padded(DIM)], with zeros for padding and dead rows. A `live` of None is all."""
    dim = tl.arange(0, padded(DIM))[None, :]
    if live is None and padded(DIM) == DIM:
        tile = tl.load(addresses)
    elif live is None:
        tile = tl.load(addresses, mask=dim < DIM, other=0.0)
    else:
        tile = tl.load(addresses, mask=live[:, None] & (dim < DIM), other=0.0)
    return tile


@triton.jit
def store_vectors(starts, tile, live, DIM: tl.constexpr):
    """Store [rows, padded(DIM)], rounded to the dtype that `starts` points to."""
    tile = tile.to(starts.dtype.element_ty)
    dim = tl.arange(0, padded(DIM))[None, :]
    tl.store(starts[:, None] + dim, tile, mask=live[:, None] & (dim < DIM))


@triton.jit
def output_row(token, head, S: tl.constexpr):
    return token.to(tl.int64) * (S.KV_HEADS * S.GROUP) + head


@triton.jit
def store_output(out, lse, token, head, live, result, S: tl.constexpr):
    """Store an attention result, which is a pair of its output and its LSE."""
    row = output_row(token, head, S)
    store_vectors(out + row * S.VALUE_DIM, result[0], live, S.VALUE_DIM)
    if lse is not None:
        tl.store(lse + row, result[1], mask=live)
