"""PyTorch's own attention as a peer: SDPA by each of its routes, and FlexAttention."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from batchline_kernels.verification.cases import Case
from helpers.contestant import Contestant, Unavailable, repacking
from helpers.spot_check import Operands, blocks_in_use, sequences

MOST_CUDNN_SHAPES = 8  # it compiles a plan for each


class SdpaBatch(NamedTuple):
    q: Tensor  # (batch, tokens, heads, dim)
    k: Tensor
    v: Tensor
    mask: Tensor | None


def sdpa_contiguous(case: Case) -> Contestant:
    return _contiguous(case, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def sdpa_flash(case: Case) -> Contestant:
    return _contiguous(case, [SDPBackend.FLASH_ATTENTION])


def sdpa_cudnn(case: Case) -> Contestant:
    if len(set(zip(case.q_lens, case.kv_lens, strict=True))) > MOST_CUDNN_SHAPES:
        raise Unavailable(f"it is run on at most {MOST_CUDNN_SHAPES} different lengths")
    return _contiguous(case, [SDPBackend.CUDNN_ATTENTION])


def sdpa_per_sequence(case: Case) -> Contestant:
    if case.pages is None:
        batches = [_batch([operands]) for operands in sequences(case)]
        return repacking(lambda: [_sdpa(*batch) for batch in batches], _concatenated)
    queries = case.q.split(list(case.q_lens))
    tables = blocks_in_use(case, case.pages.block_table)
    masks = [_chunk_mask(q, length) for q, length in zip(queries, case.kv_lens, strict=True)]

    def attend(q: Tensor, blocks: Tensor, length: int, mask: Tensor | None) -> Tensor:
        k = case.k.index_select(0, blocks).flatten(0, 1)
        v = case.v.index_select(0, blocks).flatten(0, 1)
        return _sdpa(q[None], k[None, :length], v[None, :length], mask)

    return repacking(lambda: list(map(attend, queries, tables, case.kv_lens, masks)), _concatenated)


def sdpa_padded(case: Case) -> Contestant:
    q = _pad(case.q, case.q_lens)
    k = case.k.nan_to_num()  # SDPA reads the slots that it masks
    v = case.v.nan_to_num()

    def unpadded(out: Tensor) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(out, case.q_lens, strict=True)])

    if case.pages is None:
        k = _pad(k, case.kv_lens)
        v = _pad(v, case.kv_lens)
        return repacking(lambda: _sdpa(q, k, v, mask=None), unpadded)

    num_blocks, block_size, kv_heads, dim = k.shape
    table = case.pages.block_table.clamp(max=num_blocks - 1)
    blocks = table.flatten()
    earlier_keys = torch.tensor(case.kv_lens) - torch.tensor(case.q_lens)
    position = earlier_keys[:, None] + torch.arange(q.shape[1])  # (batch, queries)
    visible = torch.arange(table.shape[1] * block_size) <= position[:, None, :, None]
    mask = _additive(visible, q.dtype)

    def run() -> Tensor:
        keys = k.index_select(0, blocks).view(len(q), -1, kv_heads, dim)
        values = v.index_select(0, blocks).view(len(q), -1, kv_heads, dim)
        return _sdpa(q, keys, values, mask)

    return repacking(run, unpadded)


def flex(case: Case) -> Contestant:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    groups = _equal_neighbours(case)
    if len(groups) > 1:
        raise Unavailable("it is run on equal lengths only")
    q, k, v = (operand.transpose(1, 2) for operand in _stacked(groups[0]))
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
    return repacking(
        lambda: attend(q, k, v, block_mask=mask, enable_gqa=True),
        lambda out: out.transpose(1, 2).flatten(0, 1),
    )


def _contiguous(case: Case, kernels: list[SDPBackend]) -> Contestant:
    # Given an implicit mask, any kernel but the GPU's flash has PyTorch write it out in each call.
    implicit_mask = case.q.is_cuda and kernels == [SDPBackend.FLASH_ATTENTION]
    batches = [_batch(group, implicit_mask) for group in _equal_neighbours(case)]

    def run() -> list[Tensor]:
        with sdpa_kernel(kernels):
            return [_sdpa(*batch) for batch in batches]

    return repacking(run, _concatenated)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """On (batch, tokens, heads, dim), by SDPA's fastest route. Causal where there is no mask."""
    batch, queries, _, dim = q.shape
    kv_heads = k.shape[2]
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if queries == 1 and q.is_cpu:  # a group's heads as rows, so that K and V are read once
        grouped = q.view(batch, kv_heads, -1, dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask).reshape(q.shape)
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
    """SDPA's `is_causal` aligns top-left, so a chunk shorter than its context needs a mask."""
    queries = len(q)
    if queries in (1, keys):
        return None
    if implicit:
        from torch.nn.attention.bias import causal_lower_right

        return causal_lower_right(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return _additive(visible, q.dtype)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """SDPA would convert a boolean mask to this in each call."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)


def _equal_neighbours(case: Case) -> list[list[Operands]]:
    """Runs of sequences with the same lengths, which can share a call."""
    runs = groupby(sequences(case), key=lambda operands: (len(operands.q), len(operands.k)))
    return [list(run) for _, run in runs]


def _stacked(group: Sequence[Operands]) -> Operands:
    queries, keys, values = zip(*group, strict=True)
    return Operands(torch.stack(queries), torch.stack(keys), torch.stack(values))


def _batch(group: Sequence[Operands], implicit_mask: bool = False) -> SdpaBatch:
    q, k, v = _stacked(group)
    return SdpaBatch(q, k, v, mask=_chunk_mask(q[0], k.shape[1], implicit_mask))


def _pad(packed: Tensor, lengths: Sequence[int]) -> Tensor:
    return pad_sequence(list(packed.split(list(lengths))), batch_first=True)


def _concatenated(outs: list[Tensor]) -> Tensor:
    return torch.cat([out.flatten(0, 1) for out in outs])
