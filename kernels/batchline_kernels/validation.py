"""Argument checks for every backend. Contents on a GPU are read only under `check=True`."""

from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from batchline_kernels.options import (
    ChunkOptions,
    DecodeOptions,
    Features,
    LatentOptions,
    Options,
    PagedOptions,
    refuse_unknown,
    resolve,
)

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)
# The largest magnitude that each quantised cache type holds.
QUANTISED_LIMIT = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def expect(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    like: Tensor,
) -> Tensor:
    """A string in `shape` names an axis of any size. The tensor must be on `like`'s device."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        axes = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor is not like and tensor.device != like.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the other arguments are on {like.device}"
        )
    return tensor


def check_ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    options: Options,
) -> Features:
    _check_tokens("q", q)
    dim = q.shape[2]
    expect("k", k, ("tokens", "KV heads", dim), (q.dtype,), q)
    expect("v", v, (*k.shape[:2], "head size"), (q.dtype,), q)
    _check_value_size("v", v)
    _check_heads(q, "k", kv_heads=k.shape[1])
    features = resolve(options, Options.__optional_keys__, dim)
    _check_offsets("cu_seqlens_q", cu_seqlens_q, "seqs + 1", q, features)
    _check_offsets("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q), k, features)
    _check_biases(q, len(cu_seqlens_q) - 1, features)
    return features


def check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    options: PagedOptions,
) -> Features:
    """Without `cu_seqlens_q` this is a decode: one query per sequence."""
    _check_tokens("q", q)
    accepted = DecodeOptions if cu_seqlens_q is None else ChunkOptions
    features = resolve(options, accepted.__optional_keys__, head_dim=q.shape[2])
    _check_cache(q, k_cache, v_cache, features.k_scale, features.v_scale)
    num_blocks, block_size, kv_heads, _ = k_cache.shape
    _check_heads(q, "k_cache", kv_heads)
    seqs = len(q)
    if cu_seqlens_q is not None:
        _check_offsets("cu_seqlens_q", cu_seqlens_q, "seqs + 1", q, features)
        seqs = len(cu_seqlens_q) - 1
        if features.parents is not None:
            expect("parents", features.parents, (len(q),), INDICES, q)
            if features.check or q.is_cpu:  # there, reading them waits for nothing
                check_parents(features.parents, cu_seqlens_q)
    expect("block_table", block_table, (seqs, "blocks per sequence"), INDICES, q)
    expect("kv_lens", kv_lens, (seqs,), INDICES, q)
    _check_biases(q, seqs, features)
    if features.host_kv_lens is not None and len(features.host_kv_lens) != seqs:
        raise ValueError(f"host_kv_lens must hold {seqs} lengths, got {len(features.host_kv_lens)}")
    if features.selected_blocks is not None:
        expect("selected_blocks", features.selected_blocks, (seqs, kv_heads, "n"), INDICES, q)
    if features.check:
        _check_table_contents(block_table, kv_lens, num_blocks, block_size)
    if features.check and features.selected_blocks is not None:
        _check_selection(features.selected_blocks, width=block_table.shape[1])
    return features


class LatentCall(NamedTuple):
    """A latent call as a paged one with one KV head, whose values are a view of its keys."""

    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor | None
    options: ChunkOptions  # which a decode takes too, as it has no `parents`
    features: Features


def check_latent(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    value_dim: int,
    options: LatentOptions,
) -> LatentCall:
    _check_tokens("q", q)
    refuse_unknown(options, LatentOptions.__optional_keys__)
    given = {name: value for name, value in options.items() if value is not None}
    k_cache, scales = _as_one_head(q, kv_cache, options.get("kv_scale"))
    if not isinstance(value_dim, int) or not 1 <= value_dim <= q.shape[2]:
        raise ValueError(f"value_dim must be an integer from 1 to {q.shape[2]}, got {value_dim!r}")
    cu_seqlens_q = options.get("cu_seqlens_q")
    if "parents" in given and cu_seqlens_q is None:
        raise ValueError("parents needs cu_seqlens_q")
    given.pop("cu_seqlens_q", None)
    if given.pop("kv_scale", None) is not None:
        given |= {"k_scale": scales, "v_scale": scales}
    paged = cast(ChunkOptions, given)
    v_cache = k_cache[..., :value_dim]
    features = check_paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, paged)
    return LatentCall(k_cache, v_cache, cu_seqlens_q, paged, features)


def check_latent_write(
    latents: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: Tensor | None, check: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the latents, the cache and its scales, each with an axis for one head."""
    rows = expect("latents", latents, ("tokens", "entry size"), FLOATS, latents)[:, None]
    cache, scales = _as_one_head(rows, kv_cache, kv_scale)
    check_write(rows, rows, cache, cache, slots, scales, scales, check)
    return rows, cache, scales


def _as_one_head(
    like: Tensor, kv_cache: Tensor, kv_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    shape = ("blocks", "block size", like.shape[2])
    expect("kv_cache", kv_cache, shape, (like.dtype, *QUANTISED_LIMIT), like)
    _check_storage("kv", kv_cache, kv_scale)
    return kv_cache[:, :, None], None if kv_scale is None else kv_scale[:, :, None]


def check_parents(parents: Tensor, cu_seqlens_q: Tensor) -> None:
    values = parents.tolist()
    for seq, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        for token, parent in enumerate(values[start:end]):
            if not -1 <= parent < token:
                raise ValueError(
                    "parents must each be -1 or the index of an earlier token within the same "
                    f"chunk, but token {token} of sequence {seq} has parent {parent}"
                )


def check_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    check: bool,
) -> None:
    _check_tokens("k", k)
    _check_cache(k, k_cache, v_cache, k_scale, v_scale)
    num_blocks, block_size, kv_heads, dim = k_cache.shape
    expect("k", k, ("tokens", kv_heads, dim), FLOATS, k)
    expect("v", v, (*k.shape[:2], v_cache.shape[3]), (k.dtype,), k)
    expect("slots", slots, (len(k),), INDICES, k)
    if check:
        written = slots[slots >= 0]
        capacity = num_blocks * block_size
        if (written >= capacity).any() or len(written.unique()) != len(written):
            raise ValueError(f"slots must be distinct and below the cache's {capacity} slots")


def _fits(actual: torch.Size, shape: tuple[int | str, ...]) -> bool:
    if len(actual) != len(shape):
        return False
    for axis, wanted in enumerate(shape):
        if wanted != actual[axis] and not isinstance(wanted, str):
            return False
    return True


def _check_tokens(name: str, tensor: Tensor) -> None:
    expect(name, tensor, ("tokens", "heads", "head size"), FLOATS, tensor)
    if 0 in tensor.shape[1:]:
        raise ValueError(
            f"{name} needs at least one head of at least one element, got {tuple(tensor.shape)}"
        )


def _check_value_size(name: str, values: Tensor) -> None:
    if values.shape[-1] == 0:
        raise ValueError(f"{name}'s head size must be at least 1")


def _check_heads(q: Tensor, name: str, kv_heads: int) -> None:
    if kv_heads == 0 or q.shape[1] % kv_heads:
        raise ValueError(
            f"q has {q.shape[1]} heads, which is not a multiple of {name}'s {kv_heads}"
        )


def _check_cache(
    like: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    shape = ("blocks", "block size", "KV heads", like.shape[2])
    expect("k_cache", k_cache, shape, (like.dtype, *QUANTISED_LIMIT), like)
    expect("v_cache", v_cache, (*k_cache.shape[:3], "head size"), (k_cache.dtype,), like)
    _check_value_size("v_cache", v_cache)
    if k_cache.shape[1] == 0:
        raise ValueError("k_cache's block size must be at least 1")
    _check_storage("k", k_cache, k_scale)
    _check_storage("v", v_cache, v_scale)


def _check_storage(name: str, cache: Tensor, scale: Tensor | None) -> None:
    if cache.stride(-1) != 1 and cache.numel():
        raise ValueError(f"{name}_cache must be contiguous in its last axis")
    if cache.dtype in QUANTISED_LIMIT:
        scale = expect(f"{name}_scale", scale, cache.shape[:-1], (torch.float32,), cache)
        if not scale.is_contiguous():
            raise ValueError(f"{name}_scale must be contiguous")
    elif scale is not None:
        raise ValueError(
            f"{name}_scale is for an FP8 or INT8 cache, but {name}_cache is {cache.dtype}"
        )


def _check_offsets(
    name: str,
    offsets: Tensor,
    length: int | str,
    packed: Tensor,
    features: Features,
) -> None:
    expect(name, offsets, (length,), INDICES, packed)
    if len(offsets) == 0 or (len(offsets) == 1 and len(packed)):
        raise ValueError(
            f"{name} must hold one offset per sequence and then the total, got {len(offsets)}"
        )
    if not features.check:
        return
    if offsets[0] != 0 or offsets[-1] != len(packed) or (offsets.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to the {len(packed)} packed tokens")


def _check_biases(q: Tensor, seqs: int, features: Features) -> None:
    heads = q.shape[1]
    if (slopes := features.alibi_slopes) is not None:
        per_sequence = isinstance(slopes, Tensor) and slopes.ndim == 2
        shape = (seqs, heads) if per_sequence else (heads,)
        expect("alibi_slopes", slopes, shape, FLOATS, q)
    if features.sinks is not None:
        expect("sinks", features.sinks, (heads,), FLOATS, q)


def _check_selection(selected: Tensor, width: int) -> None:
    if ((selected < -1) | (selected >= width)).any():
        raise ValueError(f"selected_blocks must each be -1 or a position from 0 to {width - 1}")
    ordered = selected.sort().values
    if ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any():
        raise ValueError("selected_blocks lists a block twice for one KV head")


def _check_table_contents(
    block_table: Tensor,
    kv_lens: Tensor,
    num_blocks: int,
    block_size: int,
) -> None:
    width = block_table.shape[1]
    capacity = width * block_size
    if ((kv_lens < 0) | (kv_lens > capacity)).any():
        raise ValueError(
            f"kv_lens must be from 0 to {capacity}, the keys that the table can address"
        )
    first_keys = torch.arange(width, device=kv_lens.device) * block_size
    in_use = block_table[first_keys < kv_lens[:, None]]
    if ((in_use < 0) | (in_use >= num_blocks)).any():
        raise ValueError(f"block_table holds a block id outside 0 to {num_blocks - 1}")
