"""Runs a sparse rule for one layer: it keeps the summaries, and asks for each decode's blocks.

A summary belongs to a block of the pool, so the prefix cache shares it with the keys. It is made
whenever the block's last slot is written, and shown only for the blocks before a query's own. Those
are full, so what a block held for an earlier request never counts.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.batch import Batch, Group
from batchline.runtime.kv_cache import KvCache
from batchline.scheduling.hooks import import_class
from batchline.sparse.quest import Quest
from batchline.sparse.rule import SparseRule
from batchline.spec.layers import AttentionSpec
from batchline.spec.memory import CacheLayout, RuleBytes
from batchline.spec.model import ModelSpec

MAX_GATHERED_BYTES = 2**26  # of summaries: a batch that has more is chosen for in slices
WORKING_COPIES = 4  # of those, which a rule is allowed for its intermediates
Result = TypeVar("Result")


class Rules:
    """The rule of each layer that has no window. One with a window reads that whole."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`spec` is one rank's share."""
        self._config = config
        if spec.latent_attention:
            raise SettingError("sparse does not work with latent attention, which the model has")
        kind = _rule_class(config.sparse)
        self.hooks = {
            index: Hooks(kind, index, layer.attention, config.block_size, dtype, device)
            for index, layer in enumerate(spec.layers)
            if layer.attention.window is None
        }
        if not self.hooks:
            raise SettingError("sparse needs a layer without a sliding window; the model has none")

    def bytes_needed(self, layout: CacheLayout, max_seq_len: int) -> RuleBytes:
        sizes = {index: hooks.blank.nbytes for index, hooks in self.hooks.items()}
        per_block = sum(size * layout.places[index].parts for index, size in sizes.items())
        of_a_seq = max(sizes.values()) * -(-max_seq_len // self._config.block_size)
        gathered = min(of_a_seq * self._config.slots, max(of_a_seq, MAX_GATHERED_BYTES))
        return RuleBytes(per_block * len(layout.windows), working=WORKING_COPIES * gathered)

    def selector(self, layer: int, cache: KvCache) -> "Selector | None":
        if layer not in self.hooks:
            return None
        return Selector(self.hooks[layer], cache, self._config.sparse_blocks)


def _rule_class(name: str) -> type[SparseRule]:
    kind = Quest if name == "quest" else import_class("sparse", name)
    if not (isinstance(kind, type) and issubclass(kind, SparseRule)):
        raise SettingError(f"sparse={name} must name a subclass of batchline.SparseRule")
    return kind


class Hooks:
    """Calls one layer's rule and checks its answers. A hook that fails is named."""

    def __init__(
        self,
        kind: type[SparseRule],
        layer: int,
        attention: AttentionSpec,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._name = kind.__name__
        self.dtype = dtype
        self._rule = self._call("__init__", kind, layer)
        shape = (2, attention.kv_heads, block_size, attention.head_dim)
        trial = self.summarise(torch.zeros(shape, dtype=dtype, device=device))
        self.blank = torch.zeros_like(trial[0])  # it has the shape and dtype of a block's summary

    def summarise(self, keys: Tensor) -> Tensor:
        summaries = self._call("summarise", self._rule.summarise, keys)
        if not isinstance(summaries, Tensor) or summaries.shape[:2] != keys.shape[:2]:
            raise self._nonsense("summarise", summaries, "a tensor of (blocks, KV heads, ...)")
        return summaries

    def choose(self, q: Tensor, summaries: Tensor, newest: Tensor, count: int) -> Tensor:
        chosen = self._call("choose", self._rule.choose, q, summaries, newest, count)
        if not (
            isinstance(chosen, Tensor)
            and chosen.dtype in (torch.int32, torch.int64)
            and chosen.shape[:-1] == q.shape[:2]
            and 0 < chosen.shape[-1] <= count
        ):
            wanted = f"int32 or int64 of (seqs, KV heads, n), with n from 1 to count={count}"
            raise self._nonsense("choose", chosen, wanted)
        return chosen

    def _call(self, hook: str, function: Callable[..., Result], *given: object) -> Result:
        try:
            return function(*given)
        except Exception as error:
            # The graph runner answers this kind by warning, and running the step eagerly.
            if isinstance(error, RuntimeError) and _is_capturing():
                raise
            raise SettingError(
                f"the sparse rule's {self._name}.{hook}: raised {error!r}"
            ) from error

    def _nonsense(self, hook: str, value: object, wanted: str) -> SettingError:
        found = f"{value.dtype} of {tuple(value.shape)}" if isinstance(value, Tensor) else value
        return SettingError(
            f"the sparse rule's {self._name}.{hook}: must return {wanted}, "
            f"but returned {found!s:.100}"
        )


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Rows(NamedTuple):
    """Where one step's summaries lie, for all layers that share a block table."""

    filled: Tensor  # the blocks that the step fills, and on a GPU some padding
    written: Tensor  # the row for each one's summary
    read: Tensor | None = None  # (decodes, places): the row of each place's summary
    newest: Tensor | None = None  # (decodes, 1, 1)


class Selector:
    """One layer's summaries. After a row for each block come one of zeros and one for padding."""

    def __init__(self, hooks: Hooks, cache: KvCache, max_blocks: int) -> None:
        self._hooks = hooks
        self._cache = cache
        self._max_blocks = max_blocks
        self._blocks, self._block_size, self._kv_heads, _ = cache.k.shape
        self.summaries = hooks.blank.new_zeros(self._blocks + 2, *hooks.blank.shape)
        self.on_choice: Callable[[Tensor], None] | None = None  # for whoever counts what is read

    def select(self, batch: Batch, q: Tensor) -> Tensor | None:
        """Summarise the blocks that the step has filled, and return the decodes' selection."""
        key = (Rows, self._blocks)
        if key not in batch.prepared:
            batch.prepared[key] = self._find_rows(batch)
        rows: Rows = batch.prepared[key]
        if len(rows.filled):
            made = self._hooks.summarise(self._keys(rows.filled))
            self.summaries.index_copy_(0, rows.written, made)
        if batch.decodes is None or rows.read is None or rows.newest is None:
            return None
        queries = q[batch.decodes.rows].unflatten(1, (self._kv_heads, -1))
        seqs = max(1, MAX_GATHERED_BYTES // max(1, self._hooks.blank.nbytes * rows.read.shape[1]))
        slices = zip(*(each.split(seqs) for each in (queries, rows.read, rows.newest)), strict=True)
        selected = torch.cat([self._choose(*each) for each in slices])
        if self.on_choice:
            self.on_choice(selected)
        return selected

    def _choose(self, q: Tensor, read: Tensor, newest: Tensor) -> Tensor:
        gathered = self.summaries.index_select(0, read.flatten()).unflatten(0, tuple(read.shape))
        count = min(self._max_blocks, read.shape[1])
        chosen = self._hooks.choose(q, gathered.transpose(1, 2), newest, count).sort().values
        before = torch.nn.functional.pad(chosen, (1, -1), value=-1)
        return chosen.masked_fill((chosen < 0) | (chosen == before) | (chosen > newest), -1).int()

    def _keys(self, blocks: Tensor) -> Tensor:
        keys = self._cache.k.index_select(0, blocks)
        if self._cache.k_scale is not None:
            keys = keys.float() * self._cache.k_scale.index_select(0, blocks)[..., None]
        return keys.to(self._hooks.dtype).transpose(1, 2)

    def _find_rows(self, batch: Batch) -> Rows:
        size = self._block_size
        slots = batch.slots.long()  # a graph's spare tokens have -1
        blocks = (slots // size).masked_fill(slots % size != size - 1, -1)
        if blocks.is_cpu:
            blocks = blocks[blocks >= 0]
        else:  # the host must not wait for their number, so it takes the most that there can be
            groups = filter(None, (batch.decodes, batch.prompts, batch.chunks))
            most = len(slots) // size + sum(len(group.kv_lens) for group in groups)
            blocks = blocks.topk(min(most, len(slots))).values
        rows = Rows(blocks.clamp(min=0), written=blocks.masked_fill(blocks < 0, self._blocks + 1))
        return self._with_reads(rows, batch.decodes) if batch.decodes else rows

    def _with_reads(self, rows: Rows, decodes: Group) -> Rows:
        newest = (decodes.kv_lens[:, None].long() - 1).clamp(min=0) // self._block_size
        places = torch.arange(decodes.block_table.shape[1], device=newest.device)
        read = decodes.block_table.masked_fill(places >= newest, self._blocks)
        return rows._replace(read=read, newest=newest[..., None])
