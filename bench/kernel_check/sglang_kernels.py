"""Takes a census of SGLang 0.5.14's Triton attention, called as its Triton backend calls it."""

import linecache
import sys
import zipfile
from functools import cache
from math import ceil, log2
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton

from batchline_kernels.verification.emulator.driver import take_census
from kernel_check.floor import SMS, Demand
from kernel_check.published import Shape

PACKAGE = "sglang.srt.layers.attention.triton_ops"
MAX_SPLITS = 8  # its default, which the timings were taken with


def _splits(shape: Shape) -> int:
    """Return the splits that SGLang chooses for equal lengths. `whole` asks its kernel instead."""
    if not shape.is_decode:
        return 0
    wanted = int(SMS * max(log2(shape.length / 64), 1))  # programs
    most = min(ceil(wanted / (shape.seqs * shape.kv_heads)), MAX_SPLITS)
    return ceil(shape.length / ceil(shape.length / most))


class SglangKernels:
    """Runs three of its source files, and none of the rest, which needs a GPU to import."""

    def __init__(self, source: Path) -> None:
        root = zipfile.Path(source, "sglang/") if zipfile.is_zipfile(source) else source
        self._folder = root.joinpath(*PACKAGE.split(".")[1:])
        self._decode = self._load("decode_attention").decode_attention_fwd
        self._extend = self._load("extend_attention").extend_attention_fwd
        self._choose_splits = self._load("metadata").get_num_kv_splits_triton
        self._counted = cache(self._count)

    def whole(self, shape: Shape) -> Demand:
        return self._count(shape, self._splits_by_kernel(shape))[0]

    def by_symmetry(self, shape: Shape) -> Demand:
        """Count one sequence and one KV head, since the others' programs do the same.

        In prefill each query head has programs of its own, so one is counted of those too.
        """
        heads = shape.heads // shape.kv_heads if shape.is_decode else 1
        length = shape.keys_seen if shape.is_decode else shape.length
        part = shape._replace(seqs=1, heads=heads, kv_heads=1, length=length)
        demand, q_bytes, kv_bytes = self._counted(part, _splits(shape))
        copies = shape.seqs * shape.heads // heads
        return demand._replace(
            cycles=[np.tile(cycles, (copies, 1)) for cycles in demand.cycles],
            read_bytes=copies * q_bytes + shape.seqs * shape.kv_heads * kv_bytes,
            written_bytes=copies * demand.written_bytes,
        )

    def _splits_by_kernel(self, shape: Shape) -> int:
        if not shape.is_decode:
            return 0
        lengths = torch.full((shape.seqs,), shape.length, dtype=torch.int32)
        splits = torch.empty_like(lengths)
        sizes = (shape.seqs, 1, shape.heads, shape.kv_heads, MAX_SPLITS, SMS)
        padded = max(256, triton.next_power_of_2(shape.seqs))
        self._choose_splits[(1,)](splits, lengths, *sizes, MAX_NUM_SEQ=padded)
        return int(splits[0])

    def _count(self, shape: Shape, splits: int) -> tuple[Demand, int, int]:
        """Return the demand, and the distinct bytes that it reads of Q and of K and V."""
        seqs = shape.seqs
        queries, keys = (1, shape.keys_seen) if shape.is_decode else (shape.length, shape.length)
        q, out, k, v = (
            torch.empty(seqs * tokens, heads, shape.dim, dtype=torch.bfloat16)
            for tokens, heads in 2 * [(queries, shape.heads)] + 2 * [(keys, shape.kv_heads)]
        )
        offsets = torch.arange(seqs + 1, dtype=torch.int32) * keys
        slots = torch.arange(seqs * keys)

        def decode() -> None:
            self._decode(
                *(q, k, v, out, offsets, slots),
                attn_logits=torch.empty(seqs, shape.heads, MAX_SPLITS, shape.dim),
                attn_lse=torch.empty(seqs, shape.heads, MAX_SPLITS),
                num_kv_splits=torch.full((seqs,), splits, dtype=torch.int32),
                max_kv_splits=MAX_SPLITS,
                sm_scale=shape.dim**-0.5,
                k_scale=1.0,
                v_scale=1.0,
                use_pdl=True,
            )

        def extend() -> None:
            self._extend(
                *(q, k, v, out, k, v, offsets),
                kv_indptr=torch.zeros_like(offsets),  # nothing is cached
                kv_indices=slots,
                custom_mask=None,
                is_causal=True,
                mask_indptr=None,
                max_len_extend=shape.length,
                k_scale=1.0,
                v_scale=1.0,
                sliding_window_size=shape.window or -1,
            )

        census = take_census(decode if shape.is_decode else extend)
        q_bytes, kv_bytes = (census.footprint.distinct_bytes(each)[0] for each in ([q], [k, v]))
        return Demand.of(census), q_bytes, kv_bytes

    def _load(self, name: str) -> ModuleType:
        text = (self._folder / f"{name}.py").read_text()
        module = ModuleType(f"sglang_{name}")
        path = f"{module.__name__}.py"
        linecache.cache[path] = (len(text), None, text.splitlines(True), path)  # Triton reads it
        stand_ins = {
            "sglang.srt.utils": SimpleNamespace(
                is_cuda=lambda: True, is_hip=lambda: False, is_gfx95_supported=lambda: False
            ),
            f"{PACKAGE}.prefill_attention": SimpleNamespace(context_attention_fwd=None),
        }
        with (
            patch.dict(sys.modules, stand_ins),
            patch.object(torch.cuda, "get_device_capability", lambda: (9, 0)),
        ):
            exec(compile(text, path, "exec"), vars(module))
        return module
