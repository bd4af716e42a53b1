"""PyTorch's own attention as baselines: SDPA by each route, `varlen_attn` and FlexAttention."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from baselines.interface import (
    Baseline,
    Candidate,
    Operands,
    Unavailable,
    blocks_in_use,
    import_peer,
    packed,
    sequences,
)
from batchline_kernels.verification.cases import Case

VARLEN_SPLITS = (4, 16)  # its own choice never splits a large batch, however skewed


class SdpaBatch(NamedTuple):
    q: Tensor  # (batch, tokens, heads, dim)
    k: Tensor
    v: Tensor
    mask: Tensor | None


def sdpa_contiguous(case: Case) -> Baseline:
    return _contiguous(case, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def sdpa_flash(case: Case) -> Baseline:
    _require_equal_lengths(case)
    return _contiguous(case, [SDPBackend.FLASH_ATTENTION])


def sdpa_cudnn(case: Case) -> Baseline:
    _require_equal_lengths(case)
    return _contiguous(case, [SDPBackend.CUDNN_ATTENTION])


def sdpa_per_sequence(case: Case) -> Baseline:
    if case.pages is None:
        batches = [_batch([operands]) for operands in sequences(case)]
        return Baseline(lambda: [_sdpa(*batch) for batch in batches], repack=_concatenated)
    queries = case.q.split(list(case.q_lens))
    tables = blocks_in_use(case, case.pages.block_table)
    masks = [_chunk_mask(q, length) for q, length in zip(queries, case.kv_lens, strict=True)]
    most_blocks = max(map(len, tables))
    gather_k = _gatherer(case.k, most_blocks)
    gather_v = _gatherer(case.v, most_blocks)

    def attend(q: Tensor, blocks: Tensor, length: int, mask: Tensor | None) -> Tensor:
        k = gather_k(blocks).flatten(0, 1)
        v = gather_v(blocks).flatten(0, 1)
        return _sdpa(q[None], k[None, :length], v[None, :length], mask)

    return Baseline(
        lambda: list(map(attend, queries, tables, case.kv_lens, masks)), repack=_concatenated
    )


def sdpa_padded(case: Case) -> Baseline:
    q = _pad(case.q, case.q_lens)
    k = case.k.nan_to_num()  # SDPA reads the slots that it masks
    v = case.v.nan_to_num()

    def unpadded(out: Tensor) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(out, case.q_lens, strict=True)])

    if case.pages is None:
        k = _pad(k, case.kv_lens)
        v = _pad(v, case.kv_lens)
        return Baseline(lambda: _sdpa(q, k, v, mask=None), repack=unpadded)

    num_blocks, block_size, kv_heads, dim = k.shape
    table = case.pages.block_table.clamp(max=num_blocks - 1)
    blocks = table.flatten()
    earlier_keys = torch.tensor(case.kv_lens) - torch.tensor(case.q_lens)
    position = earlier_keys[:, None] + torch.arange(q.shape[1])  # (batch, queries)
    visible = torch.arange(table.shape[1] * block_size) <= position[:, None, :, None]
    mask = _additive(visible, q.dtype)
    gather_k = _gatherer(k, len(blocks))
    gather_v = _gatherer(v, len(blocks))

    def run() -> Tensor:
        keys = gather_k(blocks).view(len(q), -1, kv_heads, dim)
        values = gather_v(blocks).view(len(q), -1, kv_heads, v.shape[-1])
        return _sdpa(q, keys, values, mask)

    return Baseline(run, repack=unpadded)


def flex(case: Case) -> Baseline:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    _require_equal_lengths(case)
    q, k, v = (operand.transpose(1, 2) for operand in _stacked(sequences(case)))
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
    return Baseline(
        lambda: attend(q, k, v, block_mask=mask, enable_gqa=True),
        repack=lambda out: out.transpose(1, 2).flatten(0, 1),
    )


def varlen_candidates(case: Case) -> Iterator[Candidate]:
    """Yield PyTorch's copy of FlashAttention-2, which takes any lengths in one call."""
    attend = import_peer("torch.nn.attention.varlen").varlen_attn
    parameters = inspect.signature(attend).parameters
    is_decode = max(case.q_lens) == 1
    k, v = packed(case)
    run = partial(
        attend,
        query=case.q,
        key=k,
        value=v,
        cu_seq_q=case.cu_seqlens_q,
        cu_seq_k=case.cu_seqlens_k,
        max_q=max(case.q_lens),
        max_k=max(case.kv_lens),
        # (-1, 0) is causal, aligned bottom-right. A decode needs no mask, and only without one
        # does the kernel read each KV head once for its group, and split the keys.
        window_size=(-1, -1) if is_decode else (-1, 0),
    )
    if "enable_gqa" in parameters:  # torch 2.11 has no such flag, and passes any heads on
        run = partial(run, enable_gqa=True)
    yield partial(Baseline, run)
    if is_decode and "num_splits" in parameters:
        for splits in VARLEN_SPLITS:
            yield partial(Baseline, partial(run, num_splits=splits), f"num_splits={splits}")


def _gatherer(cache: Tensor, most_blocks: int) -> Callable[[Tensor], Tensor]:
    """Gather into one buffer: a new one's page faults can take longer than the attention."""
    buffer = cache.new_empty(most_blocks, *cache.shape[1:])
    return lambda blocks: torch.index_select(cache, 0, blocks, out=buffer[: len(blocks)])


def _require_equal_lengths(case: Case) -> None:
    if len(set(zip(case.q_lens, case.kv_lens, strict=True))) > 1:
        raise Unavailable("it would make a serial call for each length, which is no fair baseline")


def _contiguous(case: Case, kernels: list[SDPBackend]) -> Baseline:
    # Given an implicit mask, any kernel but the GPU's flash has PyTorch write it out in each call.
    implicit_mask = case.q.is_cuda and kernels == [SDPBackend.FLASH_ATTENTION]
    batches = [_batch(group, implicit_mask) for group in _equal_neighbours(case)]

    def run() -> list[Tensor]:
        with sdpa_kernel(kernels):
            return [_sdpa(*batch) for batch in batches]

    return Baseline(run, repack=_concatenated)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attend over (batch, tokens, heads, dim) by SDPA's fastest route, causally if unmasked."""
    batch, queries, _, dim = q.shape
    kv_heads = k.shape[2]
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if queries == 1 and q.is_cpu:  # a group's heads as rows, so that K and V are read once
        grouped = q.view(batch, kv_heads, -1, dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask).reshape(*q.shape[:-1], -1)
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k,
        v,
        attn_mask=mask,
        is_causal=mask is None and queries > 1,
        enable_gqa=True,
    )
    return out.transpose(1, 2)


def _chunk_mask(q: Tensor, keys: int, implicit: bool = False) -> Tensor | None:
    """Return the mask of a chunk shorter than its context: SDPA's `is_causal` aligns top-left."""
    queries = len(q)
    if queries in (1, keys):
        return None
    if implicit:
        from torch.nn.attention.bias import causal_lower_right

        return causal_lower_right(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return _additive(visible, q.dtype)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask to an additive one, which SDPA would otherwise do in each call."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)


def _equal_neighbours(case: Case) -> list[list[Operands]]:
    """Group neighbouring sequences of the same lengths, which can share a call."""
    runs = groupby(sequences(case), key=lambda operands: (len(operands.q), len(operands.k)))
    return [list(run) for _, run in runs]


def _stacked(group: Sequence[Operands]) -> Operands:
    queries, keys, values = zip(*group, strict=True)
    return Operands(torch.stack(queries), torch.stack(keys), torch.stack(values))


def _batch(group: Sequence[Operands], implicit_mask: bool = False) -> SdpaBatch:
    q, k, v = _stacked(group)
    return SdpaBatch(q, k, v, mask=_chunk_mask(q[0], k.shape[1], implicit_mask))


def _pad(rows: Tensor, lengths: Sequence[int]) -> Tensor:
    return pad_sequence(list(rows.split(list(lengths))), batch_first=True)


def _concatenated(outs: list[Tensor]) -> Tensor:
    return torch.cat([out.flatten(0, 1) for out in outs])
