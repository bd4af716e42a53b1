"""Turns a plan into the tensors of one step. Built once, and passed to every layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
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
    positions: Tensor
    slots: Tensor
    sample_rows: Tensor  # in the plan's order
    decodes: Group | None = None
    prompts: Group | None = None
    chunks: Group | None = None


def build_batch(
    spans: Sequence[Span], block_size: int, device: torch.device, quantised: bool = False
) -> Batch:
    """With a quantised cache prompts also read the cache, so that chunking cannot change a result."""

    def upload(values: ArrayLike, dtype: type = np.int32) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=True)

    kinds: tuple[list[Span], ...] = ([], [], [])
    for span in spans:
        kinds[0 if span.length == 1 else 1 if span.start == 0 and not quantised else 2].append(span)

    tokens: list[int] = []
    positions, slots, sample_row = [], [], {}
    groups: list[Group | None] = []
    for members in kinds:
        if not members:
            groups.append(None)
            continue
        first_row, q_lens = len(tokens), [span.length for span in members]
        kv_lens = [span.start + span.length for span in members]
        table = np.zeros((len(members), -(-max(kv_lens) // block_size)), np.int64)
        for row, span in zip(table, members, strict=True):
            row[: len(span.blocks)] = span.blocks[: len(row)]
            tokens += span.request.tokens(span.start, span.start + span.length - span.filler)
            sample_row[span.request] = len(tokens) - 1
            tokens += [0] * span.filler
        offsets = list(accumulate(q_lens, initial=0))
        position = np.arange(offsets[-1]) + np.repeat(np.subtract(kv_lens, offsets[1:]), q_lens)
        blocks = table[np.repeat(np.arange(len(members)), q_lens), position // block_size]
        positions.append(position)
        slots.append(blocks * block_size + position % block_size)
        groups.append(
            Group(
                slice(first_row, len(tokens)),
                upload(table),
                upload(kv_lens),
                upload(offsets),
                q_lens,
                kv_lens,
            )
        )
    sample_rows = [sample_row[span.request] for span in spans if span.samples]
    stream = (tokens, np.concatenate(positions), np.concatenate(slots), sample_rows)
    token_ids, token_positions, token_slots, rows = (upload(values, np.int64) for values in stream)
    return Batch(token_ids, token_positions, token_slots, rows, *groups)
