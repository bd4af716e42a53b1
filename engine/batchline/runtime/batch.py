"""Turns a plan into the tensors of one step. Built once, and passed to every layer."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from batchline.scheduling.plan import Span


class Group(NamedTuple):
    """Sequences that go to one kernel. They are adjacent in the token stream."""

    rows: slice
    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor
    # Host copies, so that dispatch never waits for the device. None under a CUDA graph.
    host_q_lens: Sequence[int] | None = None
    host_kv_lens: Sequence[int] | None = None


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor  # for the rotary embedding
    slots: Tensor  # where in the cache each token's key and value go
    sample_rows: Tensor  # in the plan's order
    decodes: Group | None = None
    prompts: Group | None = None
    chunks: Group | None = None


def build_batch(
    spans: Sequence[Span],
    block_size: int,
    device: torch.device,
    quantised: bool = False,
) -> Batch:
    """With a quantised cache prompts also read the cache, so that chunking changes no result."""
    kinds: dict[str, list[int]] = {"decodes": [], "prompts": [], "chunks": []}
    for index, span in enumerate(spans):
        kinds[_kind(span, quantised)].append(index)
    order = list(chain.from_iterable(kinds.values()))
    stream = [spans[index] for index in order]
    first_rows = accumulate((len(span.tokens) for span in stream), initial=0)
    first_row_of = dict(zip(order, first_rows, strict=False))

    groups = {}
    slots = []
    for kind, indices in kinds.items():
        if indices:
            members = [spans[index] for index in indices]
            table = _block_table(members, block_size)
            groups[kind] = _group(members, table, first_row_of[indices[0]], device)
            slots.append(_slots(members, table, block_size))

    sample_rows = [
        first_row_of[index] + span.sample_at
        for index, span in enumerate(spans)
        if span.sample_at is not None
    ]
    return Batch(
        tokens=_upload([token for span in stream for token in span.tokens], np.int64, device),
        positions=_upload([at for span in stream for at in span.positions], np.int64, device),
        slots=_upload(np.concatenate(slots), np.int64, device),
        sample_rows=_upload(sample_rows, np.int64, device),
        **groups,
    )


def _kind(span: Span, quantised: bool) -> str:
    if len(span.tokens) == 1:
        return "decodes"
    return "prompts" if span.start == 0 and not quantised else "chunks"


def _block_table(spans: Sequence[Span], block_size: int) -> NDArray[np.int64]:
    width = -(-max(span.end for span in spans) // block_size)
    table = np.zeros((len(spans), width), np.int64)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.blocks)] = span.blocks[:width]
    return table


def _slots(spans: Sequence[Span], table: NDArray[np.int64], block_size: int) -> NDArray[np.int64]:
    lengths = [len(span.tokens) for span in spans]
    sequence = np.repeat(np.arange(len(spans)), lengths)
    shift = np.array([span.end for span in spans]) - np.cumsum(lengths)
    index = np.arange(len(sequence)) + shift[sequence]  # within its own sequence's cache
    slots: NDArray[np.int64] = (
        table[sequence, index // block_size] * block_size + index % block_size
    )
    return slots


def _group(
    spans: Sequence[Span],
    table: NDArray[np.int64],
    first_row: int,
    device: torch.device,
) -> Group:
    q_lens = [len(span.tokens) for span in spans]
    kv_lens = [span.end for span in spans]
    offsets = list(accumulate(q_lens, initial=0))
    return Group(
        rows=slice(first_row, first_row + offsets[-1]),
        block_table=_upload(table, np.int32, device),
        kv_lens=_upload(kv_lens, np.int32, device),
        cu_seqlens_q=_upload(offsets, np.int32, device),
        host_q_lens=q_lens,
        host_kv_lens=kv_lens,
    )


def _upload(values: ArrayLike, dtype: type, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=True)
