"""Latent attention over its paged cache: absorbed for short spans, and expanded for long ones.

A batch's `prompts` are the spans that expand. Each attends to its own tokens, and then to its
cached context, of which no more than MAX_EXPANDED_KEYS are expanded at a time.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.latent import LatentAttention
from batchline.runtime.backends.base import Backend, LatentCall
from batchline.runtime.batch import Batch, Group
from batchline.runtime.block_tables import integers
from batchline.runtime.device import upload
from batchline.runtime.kv_cache import LatentCache
from batchline.spec.layers import MAX_EXPANDED_KEYS


class ContextSlice(NamedTuple):
    rows: slice  # of the queries, within their group
    slots: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


class PagedLatentLayer:
    """One layer's latent cache and expansion, bound to the backend that runs them."""

    layer_group = 0  # these layers have no window, so they share one block table

    def __init__(self, backend: Backend, cache: LatentCache, attention: LatentAttention) -> None:
        self.backend = backend
        self.cache = cache
        self._spec = attention.spec
        self._expansion = attention.expansion

    def forward(self, batch: Batch, q: Tensor, entries: Tensor) -> Tensor:
        """Cache the tokens' entries, and return their attention, (tokens, heads, value size)."""
        self.cache.write(self.backend.kernels, entries, batch.slots)
        if batch.prompts is None:
            return self._absorbed(batch, q)
        rows = batch.prompts.rows
        if self.cache.scale is not None:  # as later steps see them, so chunking changes no result
            entries = self.cache.read(batch.slots, q.dtype)
        expanded = self._expanded(batch, batch.prompts, q[rows], entries[rows])
        if len(expanded) == len(q):
            return expanded
        others = self._absorbed(batch, torch.cat([q[: rows.start], q[rows.stop :]]))
        return torch.cat([others[: rows.start], expanded, others[rows.start :]])

    def _absorbed(self, batch: Batch, q: Tensor) -> Tensor:
        """Attend to the entries as they are. `q` has the batch's rows, without those of prompts."""
        q = self._expansion.absorb(q)
        if self._spec not in batch.prepared:
            batch.prepared[self._spec] = list(self._prepare(batch, q))
        out = q.new_empty(len(q), self._spec.heads, self._spec.kv_rank)
        for call in batch.prepared[self._spec]:
            call(out, q, self.cache)
        return self._expansion.values(out)

    def _prepare(self, batch: Batch, q: Tensor) -> Iterator[LatentCall]:
        # Decodes go first: under a graph their spare rows are the chunks', which overwrite them.
        if group := batch.decodes:
            yield self.backend.prepare_latent(self._spec, self.cache, group, q, packed=False)
        if group := batch.chunks or batch.mixed:
            first_row = batch.prompts.rows.start if batch.prompts else group.rows.start
            group = group._replace(rows=slice(first_row, len(q)))
            yield self.backend.prepare_latent(self._spec, self.cache, group, q, packed=True)

    def _expanded(self, batch: Batch, group: Group, q: Tensor, entries: Tensor) -> Tensor:
        def attend(
            q: Tensor, entries: Tensor, *offsets: Tensor, causal: bool
        ) -> tuple[Tensor, Tensor]:
            k, v = self._expansion.expand(entries)
            out, lse = self.backend.kernels.ragged_prefill(
                q, k, v, *offsets, scale=self._spec.scale, causal=causal, return_lse=True
            )
            return out, lse

        out, lse = attend(q, entries, group.cu_seqlens_q, causal=True)
        if ContextSlice not in batch.prepared:
            batch.prepared[ContextSlice] = list(_context_slices(group, self.cache.kv.shape[1]))
        if not batch.prepared[ContextSlice]:
            return out
        out = out.float()  # so that many merges round no more than one
        for rows, slots, *offsets in batch.prepared[ContextSlice]:
            part, part_lse = attend(
                q[rows], self.cache.read(slots, q.dtype), *offsets, causal=False
            )
            share = torch.sigmoid(part_lse - lse[:, rows])  # (heads, tokens)
            out[rows].lerp_(part.float(), share.T[..., None])
            lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
        return out.to(q.dtype)


def _context_slices(group: Group, block_size: int) -> Iterator[ContextSlice]:
    """Cut each span's cached context into slices."""
    assert group.host_q_lens is not None and group.host_kv_lens is not None
    device = group.block_table.device
    first_rows = accumulate(group.host_q_lens, initial=0)
    spans = zip(first_rows, group.host_q_lens, group.host_kv_lens, strict=False)
    for seq, (first_row, q_len, kv_len) in enumerate(spans):
        for start in range(0, kv_len - q_len, MAX_EXPANDED_KEYS):
            keys = min(MAX_EXPANDED_KEYS, kv_len - q_len - start)
            positions = torch.arange(start, start + keys, device=device)
            blocks = group.block_table[seq].index_select(0, positions // block_size)
            cu_seqlens_q, cu_seqlens_k = upload([integers([0, q_len]), integers([0, keys])], device)
            yield ContextSlice(
                rows=slice(first_row, first_row + q_len),
                slots=blocks * block_size + positions % block_size,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_k,
            )
