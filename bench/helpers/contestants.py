"""Our kernels and their peers, each prepared for one case. Only `run` is timed."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import batchline_kernels
from batchline_kernels.verification.cases import Case
from helpers.measurements import OURS
from helpers.microbench import Call
from helpers.spot_check import Operands, blocks_in_use, sequences

CPU_BASELINES = ("sdpa_padded", "sdpa_per_sequence")
# Those two read the paged cache, as we do. The others are handed contiguous keys for free.
CPU_PEERS = (*CPU_BASELINES, "sdpa_contiguous")
GPU_PEERS = ("flash_attn", "sdpa_flash", "sdpa_cudnn", "flex_attention")

Raw = TypeVar("Raw")


class Unavailable(Exception):
    """This peer is not installed, or cannot run this case."""


class Contestant(NamedTuple):
    run: Call
    output: Callable[[], Tensor]  # runs, and gives the result as (tokens, heads, dim)


def our_backend(device: torch.device) -> ModuleType:
    """Never the interpreter: its time says nothing about a kernel."""
    if device.type == "cuda":
        return batchline_kernels
    return importlib.import_module("batchline_kernels.cpu")


def ours(case: Case, backend: ModuleType) -> Contestant:
    run = partial(case.run, backend)
    return Contestant(run, output=run)


def prepare(name: str, case: Case) -> Contestant:
    if name == OURS:
        return ours(case, our_backend(case.q.device))
    if "k_scale" in case.options:
        raise Unavailable("it does not read this quantised cache")
    peers: dict[str, Callable[[Case], Contestant]] = {
        "sdpa_padded": _padded,
        "sdpa_per_sequence": _per_sequence,
        "sdpa_contiguous": partial(_contiguous, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        "sdpa_flash": partial(_contiguous, [SDPBackend.FLASH_ATTENTION]),
        "sdpa_cudnn": partial(_contiguous, [SDPBackend.CUDNN_ATTENTION]),
        "flash_attn": _flash_attn,
        "flex_attention": _flex,
    }
    return peers[name](case)


def _contestant(run: Callable[[], Raw], pack: Callable[[Raw], Tensor]) -> Contestant:
    return Contestant(run, output=lambda: pack(run()))


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, bottom-right, on (batch, tokens, heads, dim), by SDPA's fastest route for a shape."""
    batch, queries, _, dim = q.shape
    _, keys, kv_heads, _ = k.shape
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if queries == 1 and q.is_cpu:  # a group's heads as rows, so that K and V are read once
        grouped = q.view(batch, kv_heads, -1, dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask).reshape(q.shape)
    if mask is None and 1 < queries < keys:
        if q.is_cuda:
            from torch.nn.attention.bias import causal_lower_right

            mask = causal_lower_right(queries, keys)
        else:
            mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k,
        v,
        attn_mask=mask,
        is_causal=mask is None and queries > 1,
        enable_gqa=True,
    )
    return out.transpose(1, 2)


def _concatenated(outs: list[Tensor]) -> Tensor:
    return torch.cat([out.flatten(0, 1) for out in outs])


def _is_uniform(case: Case) -> bool:
    return len(set(case.q_lens)) == len(set(case.kv_lens)) == 1


def _batches_of_one(case: Case) -> list[Operands]:
    return [Operands(q[None], k[None], v[None]) for q, k, v in sequences(case)]


def _one_batch(case: Case) -> Operands:
    """For equal lengths."""
    queries, keys, values = zip(*sequences(case), strict=True)
    return Operands(torch.stack(queries), torch.stack(keys), torch.stack(values))


def _pad(packed: Tensor, lengths: Sequence[int]) -> Tensor:
    return pad_sequence(list(packed.split(list(lengths))), batch_first=True)


def _contiguous(kernels: list[SDPBackend], case: Case) -> Contestant:
    batches = [_one_batch(case)] if _is_uniform(case) else _batches_of_one(case)

    def run() -> list[Tensor]:
        with sdpa_kernel(kernels):
            return [_sdpa(q, k, v) for q, k, v in batches]

    return _contestant(run, _concatenated)


def _per_sequence(case: Case) -> Contestant:
    if case.pages is None:
        batches = _batches_of_one(case)
        return _contestant(lambda: [_sdpa(q, k, v) for q, k, v in batches], _concatenated)
    queries = case.q.split(list(case.q_lens))
    tables = blocks_in_use(case, case.pages.block_table)

    def attend(q: Tensor, blocks: Tensor, length: int) -> Tensor:
        k = case.k.index_select(0, blocks).flatten(0, 1)
        v = case.v.index_select(0, blocks).flatten(0, 1)
        return _sdpa(q[None], k[None, :length], v[None, :length])

    return _contestant(lambda: list(map(attend, queries, tables, case.kv_lens)), _concatenated)


def _padded(case: Case) -> Contestant:
    q = _pad(case.q, case.q_lens)
    k = case.k.nan_to_num()  # SDPA reads the slots that it masks
    v = case.v.nan_to_num()

    def unpadded(out: Tensor) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(out, case.q_lens, strict=True)])

    if case.pages is None:
        k = _pad(k, case.kv_lens)
        v = _pad(v, case.kv_lens)
        return _contestant(lambda: _sdpa(q, k, v), unpadded)

    num_blocks, block_size, kv_heads, dim = k.shape
    table = case.pages.block_table.clamp(max=num_blocks - 1)
    earlier_keys = torch.tensor(case.kv_lens) - torch.tensor(case.q_lens)
    position = earlier_keys[:, None] + torch.arange(q.shape[1])  # (batch, queries)
    mask = torch.arange(table.shape[1] * block_size) <= position[:, None, :, None]

    def run() -> Tensor:
        keys = k.index_select(0, table.flatten()).view(len(q), -1, kv_heads, dim)
        values = v.index_select(0, table.flatten()).view(len(q), -1, kv_heads, dim)
        return _sdpa(q, keys, values, mask)

    return _contestant(run, unpadded)


def _flash_attn(case: Case) -> Contestant:
    try:
        flash = importlib.import_module("flash_attn")
    except ImportError as error:
        raise Unavailable(str(error)) from None
    _, keys, values = zip(*sequences(case), strict=True)
    if case.kernel == "paged_decode":
        # Its paged cache needs blocks of 256, so it gets a contiguous one.
        decode = partial(
            flash.flash_attn_with_kvcache,
            q=case.q[:, None],
            k_cache=pad_sequence(list(keys), batch_first=True),
            v_cache=pad_sequence(list(values), batch_first=True),
            cache_seqlens=case.cu_seqlens_k.diff(),
        )
        return _contestant(decode, lambda out: out[:, 0])
    prefill = partial(
        flash.flash_attn_varlen_func,
        q=case.q,
        k=torch.cat(keys),
        v=torch.cat(values),
        cu_seqlens_q=case.cu_seqlens_q,
        cu_seqlens_k=case.cu_seqlens_k,
        max_seqlen_q=max(case.q_lens),
        max_seqlen_k=max(case.kv_lens),
        causal=True,
    )
    return Contestant(prefill, output=prefill)


def _flex(case: Case) -> Contestant:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not _is_uniform(case):
        raise Unavailable("it is run on equal lengths only")
    q, k, v = (operand.transpose(1, 2) for operand in _one_batch(case))
    earlier_keys = case.kv_lens[0] - case.q_lens[0]
    mask = create_block_mask(
        lambda _batch, _head, row, key: key <= row + earlier_keys,
        B=None,
        H=None,
        Q_LEN=case.q_lens[0],
        KV_LEN=case.kv_lens[0],
        device=q.device,
    )
    torch.compiler.reset()  # past its limit on recompilations it would silently run unfused
    attend = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention
    return _contestant(
        lambda: attend(q, k, v, block_mask=mask, enable_gqa=True),
        lambda out: out.transpose(1, 2).flatten(0, 1),
    )
