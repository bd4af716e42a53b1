"""Our kernels and their peers, each prepared for one case. Only `run` is timed."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import batchline_kernels
from batchline_kernels.verification.cases import Case
from helpers.microbench import contexts

CPU_BASELINES = ("sdpa_padded", "sdpa_per_sequence")
# Those two read the paged cache, as we do. The others are handed contiguous keys for free.
CPU_PEERS = (*CPU_BASELINES, "sdpa_contiguous")
GPU_PEERS = ("flash_attn", "sdpa_flash", "sdpa_cudnn", "flex_attention")


class Unavailable(Exception):
    """This peer is not installed, or cannot run this case."""


class Contestant(NamedTuple):
    run: Callable[[], Any]
    packed: Callable[[Any], Tensor] = lambda out: out  # its result as (tokens, heads, dim)


def our_backend(device: torch.device) -> Any:
    """Never the interpreter: its time says nothing about a kernel."""
    return (
        batchline_kernels
        if device.type == "cuda"
        else importlib.import_module("batchline_kernels.cpu")
    )


def prepare(name: str, case: Case) -> Contestant:
    if name == "batchline":
        backend = our_backend(case.arguments[0].device)
        return Contestant(lambda: case.run(backend))
    if "k_scale" in case.options:
        raise Unavailable("it does not read this quantised cache")
    if name in ("sdpa_contiguous", "sdpa_flash", "sdpa_cudnn"):
        kernels = {
            "sdpa_flash": SDPBackend.FLASH_ATTENTION,
            "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
        }
        return _contiguous(case, kernels.get(name))
    peers = {
        "sdpa_padded": _padded,
        "sdpa_per_sequence": _per_sequence,
        "flash_attn": _flash_attn,
        "flex_attention": _flex,
    }
    return peers[name](case)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, bottom-right, on (batch, tokens, heads, dim), by SDPA's fastest route for the shape."""
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if q.shape[1] == 1 and q.is_cpu:  # a group's heads as rows, so that K and V are read once
        return F.scaled_dot_product_attention(
            q.view(len(q), k.shape[1], -1, q.shape[3]), k, v, mask
        ).reshape(q.shape)
    queries, keys = q.shape[1], k.shape[2]
    if mask is None and 1 < queries < keys:
        if q.is_cuda:
            from torch.nn.attention.bias import causal_lower_right

            mask = causal_lower_right(queries, keys)
        else:
            mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    causal = mask is None and queries > 1
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=causal, enable_gqa=True
    ).transpose(1, 2)


def _concatenated(outs: list[Tensor]) -> Tensor:
    return torch.cat([out.flatten(0, 1) for out in outs])


def _is_uniform(case: Case) -> bool:
    return len(set(zip(case.q_lens, case.kv_lens, strict=True))) == 1


def _dense(case: Case) -> list[tuple[Tensor, ...]]:
    """One (batch, tokens, heads, dim) call if the lengths are equal, and otherwise one per sequence."""
    sequences = [
        (q, *kv)
        for q, kv in zip(case.arguments[0].split(list(case.q_lens)), contexts(case), strict=True)
    ]
    if _is_uniform(case):
        return [tuple(torch.stack(xs) for xs in zip(*sequences, strict=True))]
    return [tuple(x[None] for x in sequence) for sequence in sequences]


def _contiguous(case: Case, kernel: SDPBackend | None) -> Contestant:
    calls = _dense(case)

    def run() -> list[Tensor]:
        with sdpa_kernel([kernel] if kernel else [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return [_sdpa(*call) for call in calls]

    return Contestant(run, _concatenated)


def _per_sequence(case: Case) -> Contestant:
    q, k, v = case.arguments[:3]
    queries = q.split(list(case.q_lens))
    if case.kernel == "ragged_prefill":
        calls = [
            (q[None], k[None], v[None]) for q, (k, v) in zip(queries, contexts(case), strict=True)
        ]
        return Contestant(lambda: [_sdpa(*call) for call in calls], _concatenated)
    tables = [
        row[: -(-length // k.shape[1])]
        for row, length in zip(case.arguments[3], case.kv_lens, strict=True)
    ]

    def run() -> list[Tensor]:
        return [
            _sdpa(
                query[None],
                *(x.index_select(0, blocks).flatten(0, 1)[None, :length] for x in (k, v)),
            )
            for query, blocks, length in zip(queries, tables, case.kv_lens, strict=True)
        ]

    return Contestant(run, _concatenated)


def _padded(case: Case) -> Contestant:
    q, k, v = (x.nan_to_num() for x in case.arguments[:3])  # SDPA reads the slots that it masks
    q = pad_sequence(list(q.split(list(case.q_lens))), batch_first=True)

    def unpadded(out: Tensor) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(out, case.q_lens, strict=True)])

    if case.kernel == "ragged_prefill":
        k, v = (pad_sequence(list(x.split(list(case.kv_lens))), batch_first=True) for x in (k, v))
        return Contestant(lambda: _sdpa(q, k, v), unpadded)
    table = case.arguments[3].clamp(max=len(k) - 1)
    position = (torch.tensor(case.kv_lens) - torch.tensor(case.q_lens))[:, None] + torch.arange(
        q.shape[1]
    )
    mask = torch.arange(table.shape[1] * k.shape[1]) <= position[:, None, :, None]

    def run() -> Tensor:
        keys, values = (
            x.index_select(0, table.flatten()).view(len(q), -1, *x.shape[2:]) for x in (k, v)
        )
        return _sdpa(q, keys, values, mask)

    return Contestant(run, unpadded)


def _flash_attn(case: Case) -> Contestant:
    try:
        flash = importlib.import_module("flash_attn")
    except ImportError as error:
        raise Unavailable(str(error)) from None
    q, (k, v) = case.arguments[0], (torch.cat(xs) for xs in zip(*contexts(case), strict=True))
    if (
        case.kernel == "paged_decode"
    ):  # its paged cache needs blocks of 256, so it gets a contiguous one
        k, v = (pad_sequence(list(x.split(list(case.kv_lens))), batch_first=True) for x in (k, v))
        return Contestant(
            lambda: flash.flash_attn_with_kvcache(
                q[:, None], k, v, cache_seqlens=case.arguments[4]
            )[:, 0]
        )
    offsets = [
        torch.tensor([0, *lens], device=q.device).cumsum(0, dtype=torch.int32)
        for lens in (case.q_lens, case.kv_lens)
    ]
    return Contestant(
        lambda: flash.flash_attn_varlen_func(
            q, k, v, *offsets, max(case.q_lens), max(case.kv_lens), causal=True
        )
    )


def _flex(case: Case) -> Contestant:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not _is_uniform(case):
        raise Unavailable("it is run on equal lengths only")
    q, k, v = (x.transpose(1, 2) for x in _dense(case)[0])
    cached = k.shape[2] - q.shape[2]
    mask = create_block_mask(
        lambda _b, _h, row, key: key <= row + cached, None, None, q.shape[2], k.shape[2], q.device
    )
    torch.compiler.reset()  # past its limit on recompilations it would silently run unfused
    attend = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention
    return Contestant(
        lambda: attend(q, k, v, block_mask=mask, enable_gqa=True),
        lambda out: out.transpose(1, 2).flatten(0, 1),
    )
