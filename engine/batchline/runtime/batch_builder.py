"""Turns a plan into a `Batch`, with one copy to the device and no Python loop over sequences."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchline.runtime.batch import Batch, Group
from batchline.runtime.block_tables import BlockTables, Integers, integers
from batchline.runtime.transfers import upload
from batchline.scheduling.plan import UNKNOWN, Span

GROUPS = ("decodes", "prompts", "chunks")
DECODE, PROMPT, CHUNK = range(3)


class Routing(NamedTuple):
    """Where the rule of one kernel for each kind of span gives way."""

    prompts_read_cache: bool = False  # a quantised one, so that chunking changes no result
    prompts_join_chunks: bool = False  # if the step has both, which saves a launch a layer
    one_launch: bool = False  # if the step has decodes and anything else


class LastSamples(NamedTuple):
    """What the step before this one sampled, still on the device."""

    tokens: Tensor
    request_ids: Sequence[int]


class Stream(NamedTuple):
    """A plan's spans, sorted by the kernel that they go to."""

    spans: Sequence[Span]
    q_lens: Integers
    kv_lens: Integers
    offsets: Integers  # each span's first row, and then the total
    place_of: Integers  # each of the plan's spans, among these
    groups: Mapping[str, slice]  # of spans


class BatchBuilder:
    def __init__(self, block_size: int, device: torch.device, routing: Routing) -> None:
        self._block_size = block_size
        self._device = device
        self._routing = routing
        self._tables = BlockTables(device)

    def build(self, spans: Sequence[Span], last: LastSamples | None = None) -> Batch:
        """`last` stands in for the tokens that are `UNKNOWN`."""
        stream = _sort(spans, self._routing)
        request_ids = _each(stream.spans, "request_id")
        update = self._tables.update(request_ids, _each(stream.spans, "blocks"))
        tokens = _joined(stream, "tokens")
        unknown = np.flatnonzero(tokens == UNKNOWN)

        arrays = {
            "tokens": tokens,
            "positions": _joined(stream, "positions"),
            "slots": self._slots(stream, update.rows),
            "sample_rows": _sample_rows(spans, stream),
            "changed_places": update.places,
            "changed_blocks": update.blocks,
        }
        if len(unknown):
            arrays["unknown"] = unknown
            arrays["sources"] = _sources(unknown, stream, request_ids, last)
        for name, members in stream.groups.items():
            offsets = stream.offsets[members.start : members.stop + 1]
            arrays[f"{name}.table_rows"] = update.rows[members]
            arrays[f"{name}.kv_lens"] = stream.kv_lens[members]
            arrays[f"{name}.offsets"] = offsets - offsets[0]
        sent = dict(zip(arrays, upload(list(arrays.values()), self._device), strict=True))

        self._tables.apply(sent["changed_places"], sent["changed_blocks"])
        if last is not None and len(unknown):
            sent["tokens"][sent["unknown"]] = last.tokens[sent["sources"]].int()
        return Batch(
            tokens=sent["tokens"],
            positions=sent["positions"],
            slots=sent["slots"],
            sample_rows=sent["sample_rows"],
            **{name: self._group(name, stream, sent) for name in stream.groups},
        )

    def _slots(self, stream: Stream, table_rows: Integers) -> Integers:
        span = np.repeat(np.arange(len(table_rows)), stream.q_lens)  # each token's
        shift = stream.kv_lens - stream.offsets[1:]
        index = np.arange(len(span)) + shift[span]  # within its own sequence's cache
        entry, within = np.divmod(index, self._block_size)
        slots: Integers = self._tables.on_host[table_rows[span], entry] * self._block_size + within
        return slots

    def _group(self, name: str, stream: Stream, sent: Mapping[str, Tensor]) -> Group:
        members = stream.groups[name]
        kv_lens = stream.kv_lens[members]
        width = -(-int(kv_lens.max()) // self._block_size)
        return Group(
            rows=slice(int(stream.offsets[members.start]), int(stream.offsets[members.stop])),
            block_table=self._tables.gather(sent[f"{name}.table_rows"], width),
            kv_lens=sent[f"{name}.kv_lens"],
            cu_seqlens_q=sent[f"{name}.offsets"],
            host_q_lens=stream.q_lens[members].tolist(),
            host_kv_lens=kv_lens.tolist(),
        )


def _sort(spans: Sequence[Span], routing: Routing) -> Stream:
    q_lens = integers(list(map(len, _each(spans, "tokens"))))
    starts = integers(_each(spans, "start"))
    kinds = np.where(q_lens == 1, DECODE, np.where(starts == 0, PROMPT, CHUNK))
    if routing.prompts_read_cache or (routing.prompts_join_chunks and kinds.max() == CHUNK):
        kinds[kinds == PROMPT] = CHUNK
    order = kinds.argsort(kind="stable")

    bounds = [0, *np.bincount(kinds, minlength=len(GROUPS)).cumsum().tolist()]
    groups = {
        name: slice(first, past)
        for name, first, past in zip(GROUPS, bounds, bounds[1:], strict=False)
        if past > first
    }
    if routing.one_launch and "decodes" in groups and len(groups) > 1:
        groups = {"mixed": slice(0, len(spans))}

    offsets = np.zeros(len(spans) + 1, np.int64)
    q_lens[order].cumsum(out=offsets[1:])
    return Stream(
        spans=list(map(spans.__getitem__, order.tolist())),
        q_lens=q_lens[order],
        kv_lens=(starts + q_lens)[order],
        offsets=offsets,
        place_of=order.argsort(kind="stable"),
        groups=groups,
    )


def _sample_rows(spans: Sequence[Span], stream: Stream) -> Integers:
    sample_at = integers([-1 if at is None else at for at in _each(spans, "sample_at")])
    rows: Integers = stream.offsets[stream.place_of] + sample_at
    return rows[sample_at >= 0]


def _sources(
    unknown: Integers, stream: Stream, request_ids: Sequence[int], last: LastSamples | None
) -> Integers:
    """For each unknown token, its row among the last samples."""
    assert last is not None, "an UNKNOWN token needs the step before"
    row_of = dict(zip(last.request_ids, range(len(last.request_ids)), strict=True))
    spans = stream.offsets.searchsorted(unknown, side="right") - 1
    return integers([row_of[request_ids[span]] for span in spans.tolist()])


def _joined(stream: Stream, field: str) -> Integers:
    values = chain.from_iterable(_each(stream.spans, field))
    return np.fromiter(values, np.int64, stream.offsets[-1])


def _each(spans: Sequence[Span], field: str) -> list[Any]:
    return list(map(attrgetter(field), spans))
