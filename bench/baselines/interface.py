"""What a baseline is, and a case's keys and values in the layouts that baselines read."""

import importlib
import math
from collections.abc import Callable, Iterable
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline_kernels.verification.cases import Case


class Unavailable(Exception):
    """This peer is not installed, or cannot run this case."""


class Baseline(NamedTuple):
    """A peer's kernel, set up for one case. Plans, masks and layouts are made outside `run`."""

    run: Callable[[], Any]
    setting: str = "default"
    repack: Callable[[Any], Tensor] = lambda out: out  # to (tokens, heads, dim); not timed

    def output(self) -> Tensor:
        return self.repack(self.run())


# One way to set a peer up. It is built on demand, since each holds its own copy of the cache.
Candidate = Callable[[], Baseline]


class Operands(NamedTuple):
    """Queries, keys and values, each of shape (..., tokens, heads, dim)."""

    q: Tensor
    k: Tensor
    v: Tensor


class Paged(NamedTuple):
    """A cache with each sequence's pages adjacent. Spare slots hold zeros: peers may read them."""

    k: Tensor  # (pages, page size, KV heads, dim)
    v: Tensor
    table: Tensor  # (seqs, max pages)
    first_pages: Tensor  # (seqs + 1,)
    kv_lens: Tensor


def import_peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(str(error)) from None


def refuse_options(case: Case, supported: Iterable[str] = ()) -> None:
    given = {name for name, value in case.options.items() if value is not None}
    if others := sorted(given - {"host_kv_lens", *supported}):
        raise Unavailable(f"it is not run with {', '.join(others)}")


def sequences(case: Case) -> list[Operands]:
    """Return each sequence's queries, keys and values, gathered and dequantised."""
    queries = case.q.split(list(case.q_lens))
    keys = _gather(case, case.k, case.options.get("k_scale"))
    values = _gather(case, case.v, case.options.get("v_scale"))
    return [Operands(q, k, v) for q, k, v in zip(queries, keys, values, strict=True)]


def blocks_in_use(case: Case, block_table: Tensor) -> list[Tensor]:
    block_size = case.k.shape[1]
    return [
        row[: math.ceil(length / block_size)]
        for row, length in zip(block_table, case.kv_lens, strict=True)
    ]


def packed(case: Case) -> tuple[Tensor, Tensor]:
    """Return the keys and the values, each of shape (tokens, KV heads, dim)."""
    _, keys, values = zip(*sequences(case), strict=True)
    return torch.cat(keys), torch.cat(values)


def paged(case: Case, page_size: int) -> Paged:
    counts = [math.ceil(length / page_size) for length in case.kv_lens]
    first_pages = torch.tensor(list(accumulate(counts, initial=0)), dtype=torch.int32)
    table = first_pages[:-1, None] + torch.arange(max(counts), dtype=torch.int32)
    table = table.clamp(max=sum(counts) - 1)
    _, keys, values = zip(*sequences(case), strict=True)
    return Paged(
        k=torch.cat([_whole_pages(rows, page_size) for rows in keys]),
        v=torch.cat([_whole_pages(rows, page_size) for rows in values]),
        table=table.to(case.q.device),
        first_pages=first_pages.to(case.q.device),
        kv_lens=case.cu_seqlens_k.diff(),
    )


def _gather(case: Case, stored: Tensor, scales: Tensor | None) -> list[Tensor]:
    if case.pages is None:
        return list(stored.split(list(case.kv_lens)))
    gathered = []
    tables = blocks_in_use(case, case.pages.block_table)
    for blocks, length in zip(tables, case.kv_lens, strict=True):
        rows = stored[blocks]
        if scales is not None:
            rows = rows.float() * scales[blocks][..., None]
        gathered.append(rows.flatten(0, 1)[:length].to(case.q.dtype))
    return gathered


def _whole_pages(rows: Tensor, page_size: int) -> Tensor:
    spare = -len(rows) % page_size
    return F.pad(rows, (0, 0, 0, 0, 0, spare)).reshape(-1, page_size, *rows.shape[1:])
