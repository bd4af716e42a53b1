"""A case's keys and values, copied into the layouts that peers read."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchline_kernels.verification.cases import Case
from helpers.spot_check import sequences


class Packed(NamedTuple):
    k: Tensor  # (tokens, KV heads, dim)
    v: Tensor


class Paged(NamedTuple):
    """Each sequence's pages are adjacent, and spare slots hold zeros, since peers may read them."""

    k: Tensor  # (pages, page size, KV heads, dim)
    v: Tensor
    table: Tensor  # (seqs, most pages)
    first_pages: Tensor  # (seqs + 1,)
    kv_lens: Tensor


def packed(case: Case) -> Packed:
    _, keys, values = zip(*sequences(case), strict=True)
    return Packed(torch.cat(keys), torch.cat(values))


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


def _whole_pages(rows: Tensor, page_size: int) -> Tensor:
    spare = -len(rows) % page_size
    return F.pad(rows, (0, 0, 0, 0, 0, spare)).reshape(-1, page_size, *rows.shape[1:])
