"""The tensors of one step, built from its plan with one copy to the device."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchline.runtime.block_tables import BlockTables, Integers, integers
from batchline.runtime.device import upload
from batchline.runtime.stream import Routing, Stream, make_stream
from batchline.scheduling.plan import UNKNOWN, Span
from batchline.scheduling.shared_prefixes import CascadeRule, SharedPrefix, shared_prefixes
from batchline.spec.memory import Table
from batchline_kernels.cascade import Cascade


class Group(NamedTuple):
    """Sequences that go to one kernel. They are adjacent in the token stream."""

    rows: slice
    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor  # within `rows`
    # Host copies, so that dispatch never waits for the device. None under a CUDA graph.
    host_q_lens: Sequence[int] | None = None
    host_kv_lens: Sequence[int] | None = None
    # For chunks that hold drafts: each row's parent within its own chunk, or -1.
    parents: Tensor | None = None

    @property
    def has_context(self) -> bool:
        return sum(self.host_kv_lens or ()) > sum(self.host_q_lens or ())


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The int32 tensors that every layer reads. Decodes come first, then prompts, then chunks."""

    tokens: Tensor
    positions: Tensor  # for the rotary embedding
    slots: Tensor  # where in the cache each token's key and value go
    sample_rows: Tensor  # in the plan's order; then the rows that have a target, likewise
    decodes: Group | None = None
    prompts: Group | None = None
    chunks: Group | None = None
    mixed: Group | None = None  # in place of those three, for `mixed_kernel`
    # Another way to run the decodes, for the layers that have this window.
    cascade: Cascade | None = None
    cascade_window: int | None = None
    # The same step for each later one of a `CacheLayout`'s tables, with its slots and blocks.
    later_layer_groups: "tuple[Batch, ...]" = ()
    # What the first layer of each kind prepared, for the others.
    prepared: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def cascade_for(self, window: int | None) -> Cascade | None:
        return self.cascade if window == self.cascade_window else None


class LastSamples(NamedTuple):
    """The tokens that the step before this one sampled, still on the device."""

    tokens: Tensor
    request_ids: Sequence[int]


class BatchBuilder:
    def __init__(
        self,
        block_size: int,
        device: torch.device,
        routing: Routing,
        cascade: CascadeRule | None = None,
        tables: Sequence[Table] = (Table(group=0),),
    ) -> None:
        self._layer_tables = tables
        self._layer_groups = tables[-1].group + 1
        self._block_size = block_size
        self._device = device
        self._routing = routing
        self.cascade = cascade
        self._tables = BlockTables(device)

    def build(
        self, spans: Sequence[Span], last: LastSamples | None = None, scoring: bool = False
    ) -> Batch:
        """Build a batch, taking `UNKNOWN` tokens from `last`. `scoring` says a span has targets."""
        stream = make_stream(spans, self._routing, scoring)
        update = self._tables.update(stream.request_ids, stream.blocks)
        arrays = {
            "tokens": stream.tokens,
            "positions": stream.positions,
            "sample_rows": stream.sample_rows,
            "changed_indices": update.indices,
            "changed_blocks": update.blocks,
        }
        for table in self._layer_tables:
            arrays[f"slots.{table.group}.{table.parts}"] = self._slots(stream, update.rows, table)
        (unknown,) = (stream.tokens == UNKNOWN).nonzero()
        if len(unknown):
            arrays["unknown"] = unknown
            arrays["sources"] = _sources(unknown, stream, last)
        for name, members in stream.groups.items():
            offsets = stream.offsets[members.start : members.stop + 1]
            arrays[f"{name}.table_rows"] = update.rows[members]
            arrays[f"{name}.kv_lens"] = stream.kv_lens[members]
            arrays[f"{name}.offsets"] = offsets - offsets[0]
            if stream.parents is not None and name in ("chunks", "mixed"):
                arrays[f"{name}.parents"] = stream.parents[offsets[0] : offsets[-1]]
        if layout := lay_out_cascade(stream, self.cascade):
            arrays |= layout.arrays
        sent = dict(zip(arrays, upload(list(arrays.values()), self._device), strict=True))

        self._tables.apply(sent["changed_indices"], sent["changed_blocks"])
        if last is not None and len(unknown):
            sent["tokens"][sent["unknown"]] = last.tokens[sent["sources"]].int()
        first, *others = self._layer_tables
        later = [self._batch(stream, sent, layout, table) for table in others]
        return self._batch(stream, sent, layout, first, later=tuple(later))

    def _batch(
        self,
        stream: Stream,
        sent: Mapping[str, Tensor],
        layout: "CascadeLayout | None",
        table: Table,
        later: tuple[Batch, ...] = (),
    ) -> Batch:
        groups = {name: self._group(name, stream, sent, table) for name in stream.groups}
        return Batch(
            tokens=sent["tokens"],
            positions=sent["positions"],
            slots=sent[f"slots.{table.group}.{table.parts}"],
            sample_rows=sent["sample_rows"],
            cascade=layout.on_device(sent, groups["decodes"].block_table) if layout else None,
            cascade_window=self.cascade.window if self.cascade else None,
            later_layer_groups=later,
            **groups,
        )

    def _slots(self, stream: Stream, table_rows: Integers, table: Table) -> Integers:
        entries = stream.cache_positions // self._block_size
        on_host = self._tables.on_host
        columns = entries * self._layer_groups + table.group
        blocks = on_host.take(table_rows[stream.spans] * on_host.shape[1] + columns) * table.parts
        slots: Integers = (blocks - entries) * self._block_size + stream.cache_positions
        return slots

    def _group(self, name: str, stream: Stream, sent: Mapping[str, Tensor], table: Table) -> Group:
        members = stream.groups[name]
        kv_lens = stream.kv_lens[members]
        width = -(-int(kv_lens.max()) // self._block_size)
        columns = slice(table.group, width * self._layer_groups, self._layer_groups)
        blocks = self._tables.gather(sent[f"{name}.table_rows"], columns)
        return Group(
            rows=slice(int(stream.offsets[members.start]), int(stream.offsets[members.stop])),
            block_table=blocks if table.parts == 1 else blocks.mul_(table.parts),
            kv_lens=sent[f"{name}.kv_lens"],
            cu_seqlens_q=sent[f"{name}.offsets"],
            host_q_lens=stream.q_lens[members],
            host_kv_lens=kv_lens.tolist(),
            parents=sent.get(f"{name}.parents"),
        )


def _sources(unknown: Integers, stream: Stream, last: LastSamples | None) -> Integers:
    """Return each unknown token's row among the last samples."""
    assert last is not None, "an UNKNOWN token needs the step before"
    row_of = dict(zip(last.request_ids, range(len(last.request_ids)), strict=True))
    return integers([row_of[stream.request_ids[span]] for span in stream.spans[unknown].tolist()])


class CascadeLayout:
    """A cascade's arrays on the host. Upload them with the batch, and pass them to `on_device`."""

    def __init__(
        self, prefixes: Sequence[SharedPrefix], kv_lens: Integers, block_size: int
    ) -> None:
        sizes = [len(prefix.members) for prefix in prefixes]
        members = integers([member for prefix in prefixes for member in prefix.members])
        prefix_lens = integers([prefix.keys for prefix in prefixes])
        shared = np.zeros_like(kv_lens)
        shared[members] = np.repeat(prefix_lens, sizes)
        tail_lens = kv_lens - shared
        self._prefix_width = int(prefix_lens.max()) // block_size
        self._tail_width = -(-int(tail_lens.max()) // block_size)
        self.arrays = {
            "members": members,
            "offsets": integers(list(accumulate(sizes, initial=0))),
            "first_members": integers([prefix.members[0] for prefix in prefixes]),
            "prefix_lens": prefix_lens,
            "shared_blocks": shared // block_size,
            "tail_lens": tail_lens,
        }

    def on_device(self, sent: Mapping[str, Tensor], block_table: Tensor) -> Cascade:
        """Build the cascade from the decodes' table. No entry past a prefix or a tail is read."""
        steps = torch.arange(self._tail_width, device=block_table.device)
        entries = (sent["shared_blocks"][:, None] + steps).clamp_(max=block_table.shape[1] - 1)
        prefix_table = block_table[:, : self._prefix_width].index_select(0, sent["first_members"])
        return Cascade(
            members=sent["members"],
            offsets=sent["offsets"],
            prefix_table=prefix_table,
            prefix_lens=sent["prefix_lens"],
            tail_table=block_table.gather(1, entries),
            tail_lens=sent["tail_lens"],
        )


def lay_out_cascade(stream: Stream, rule: CascadeRule | None) -> CascadeLayout | None:
    """Return the step's cascade, or None without a rule or decodes, or if it would not pay."""
    if rule is None or (decodes := stream.groups.get("decodes")) is None:
        return None
    kv_lens = stream.kv_lens[decodes]
    prefixes = shared_prefixes(stream.blocks[decodes], cached=(kv_lens - 1).tolist(), rule=rule)
    return CascadeLayout(prefixes, kv_lens, rule.block_size) if prefixes else None
