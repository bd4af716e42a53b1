"""The buffers that every CUDA graph reads. A batch is copied in, and padded to the graph's shape.

A spare token writes no key, and a spare sequence has no key and, unless it decodes, no query.
"""

import torch
from torch import Tensor

from batchline.runtime.batch import Batch, Group
from batchline.runtime.graphs.shapes import GraphShape, GraphShapes
from batchline_kernels.cascade import Cascade


class StaticGroup:
    def __init__(self, max_seqs: int, table_width: int, device: torch.device) -> None:
        self._max_seqs = max_seqs
        self._table = torch.zeros(max_seqs, table_width, dtype=torch.int32, device=device)
        self._kv_lens = self._table.new_zeros(max_seqs)
        self._offsets = self._table.new_zeros(max_seqs + 1)

    def load(self, group: Group | None) -> None:
        self._kv_lens.zero_()
        self._offsets.fill_(group.rows.stop if group else 0)
        if group:
            seqs, width = group.block_table.shape
            self._table[:seqs, :width] = group.block_table
            self._kv_lens[:seqs] = group.kv_lens
            torch.add(group.cu_seqlens_q, group.rows.start, out=self._offsets[: seqs + 1])

    def view(self, shape: GraphShape, decodes: bool = False) -> Group:
        """Return the padded group. Only the device knows where it begins, so it spans all rows."""
        seqs = min(shape.tokens, self._max_seqs)
        return Group(
            rows=slice(0, seqs if decodes else shape.tokens),
            block_table=self._table[:seqs, : shape.table_width],
            kv_lens=self._kv_lens[:seqs],
            cu_seqlens_q=self._offsets[: seqs + 1],
        )


class StaticCascade:
    """A cascade's buffers. A prefix has at least two members, which bounds their number."""

    def __init__(self, max_seqs: int, table_width: int, device: torch.device) -> None:
        table = torch.zeros(max_seqs, table_width, dtype=torch.int32, device=device)
        self._buffers = Cascade(
            members=table.new_zeros(max_seqs),
            offsets=table.new_zeros(max_seqs // 2 + 1),
            prefix_table=table.new_zeros(max_seqs // 2, table_width),
            prefix_lens=table.new_zeros(max_seqs // 2),
            tail_table=table,
            tail_lens=table.new_zeros(max_seqs),
        )

    def load(self, cascade: Cascade) -> None:
        self._buffers.members.zero_()
        self._buffers.offsets.fill_(len(cascade.members))
        self._buffers.prefix_lens.zero_()
        self._buffers.tail_lens.zero_()
        for buffer, values in zip(self._buffers, cascade, strict=True):
            buffer[tuple(map(slice, values.shape))] = values

    def view(self, seqs: int) -> Cascade:
        buffers = self._buffers
        return Cascade(
            members=buffers.members[:seqs],
            offsets=buffers.offsets[: seqs // 2 + 1],
            prefix_table=buffers.prefix_table[: seqs // 2],
            prefix_lens=buffers.prefix_lens[: seqs // 2],
            tail_table=buffers.tail_table[:seqs],
            tail_lens=buffers.tail_lens[:seqs],
        )


class StaticBatch:
    def __init__(
        self,
        shapes: GraphShapes,
        one_launch: bool,
        device: torch.device,
        layer_groups: int = 1,
        trees: bool = False,
    ) -> None:
        self._later = [
            StaticBatch(shapes, one_launch, device, trees=trees) for _ in range(1, layer_groups)
        ]
        self._one_launch = one_launch
        self._tokens = torch.zeros(shapes.all()[0].tokens, dtype=torch.int32, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._slots = torch.zeros_like(self._tokens)
        self._sample_rows = self._tokens.new_zeros(shapes.max_sampled)
        self._parents = torch.zeros_like(self._tokens) if trees else None
        self._decodes = StaticGroup(shapes.max_seqs, shapes.table_width, device)
        max_prefills = shapes.max_seqs if one_launch else shapes.max_prefills
        self._prefills = StaticGroup(max_prefills, shapes.table_width, device)
        max_members = shapes.max_seqs if shapes.cascade else 0
        self._cascade = StaticCascade(max_members, shapes.table_width, device)
        self._cascade_window: int | None = None

    def load(self, batch: Batch, shape: GraphShape) -> None:
        tokens = batch.tokens.shape[0]
        self._tokens[:tokens] = batch.tokens
        self._positions[:tokens] = batch.positions
        self._slots.fill_(-1)
        self._slots[:tokens] = batch.slots
        self._sample_rows.zero_()
        self._sample_rows[: batch.sample_rows.shape[0]] = batch.sample_rows
        self._decodes.load(batch.decodes)
        if batch.cascade:
            self._cascade.load(batch.cascade)
            self._cascade_window = batch.cascade_window
        if shape.prefills:
            prefills = batch.mixed or batch.prompts or batch.chunks
            self._prefills.load(prefills)
            if prefills and self._parents is not None:
                self._parents[prefills.rows] = _parents_of(prefills)
        for static, later in zip(self._later, batch.later_layer_groups, strict=True):
            static.load(later, shape)

    def view(self, shape: GraphShape) -> Batch:
        groups = {"decodes": self._decodes.view(shape, decodes=True)}
        if shape.prefills:  # a whole prompt is a chunk on no context
            parents = None if self._parents is None else self._parents[: shape.tokens]
            prefills = self._prefills.view(shape)._replace(parents=parents)
            groups = {"mixed": prefills} if self._one_launch else groups | {"chunks": prefills}
        return Batch(
            tokens=self._tokens[: shape.tokens],
            positions=self._positions[: shape.tokens],
            slots=self._slots[: shape.tokens],
            sample_rows=self._sample_rows[: shape.tokens],
            cascade=self._cascade.view(shape.tokens) if shape.cascade else None,
            cascade_window=self._cascade_window,
            later_layer_groups=tuple(static.view(shape) for static in self._later),
            **groups,
        )


def _parents_of(group: Group) -> Tensor:
    """Return each row's parent. A graph that takes trees needs them for plain chains too."""
    if group.parents is not None:
        return group.parents
    tokens = group.rows.stop - group.rows.start
    offsets = group.cu_seqlens_q
    starts = offsets[:-1].repeat_interleave(offsets.diff(), output_size=tokens)
    return torch.arange(-1, tokens - 1, device=offsets.device) - starts
