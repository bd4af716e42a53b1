"""The microbenchmarks' shapes: Llama-3-8B's heads, at sizes that suit the device."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Literal, NamedTuple, Unpack

import torch

from batchline_kernels import reference
from batchline_kernels.verification.caches import poisoned_cache, shuffled_blocks
from batchline_kernels.verification.cases import Case, CaseOptions, heavy_tailed_lengths, make_case

Size = Literal["gpu", "cpu", "toy"]

HEADS = CaseOptions(heads=32, kv_heads=8, dim=128)
TOY_HEADS = CaseOptions(heads=4, kv_heads=1, dim=64)
OTHER_GPU_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


class Problem(NamedTuple):
    name: str
    build: Callable[..., Case]  # takes keywords of `make_case`, such as the device


class Write(NamedTuple):
    tokens: int
    kv_dtype: torch.dtype | None


class CheckedWrite(NamedTuple):
    run: Callable[[], None]
    moved_bytes: int


WRITES = [Write(64, None), Write(64, torch.int8), Write(4096, None), Write(4096, torch.int8)]


class _ProblemList:
    def __init__(self, kernel: str, size: Size) -> None:
        self.kernel = kernel
        self.on_gpu = size == "gpu"
        self.other_dtypes = OTHER_GPU_DTYPES if self.on_gpu else {}
        self.defaults = (TOY_HEADS if size == "toy" else HEADS).copy()
        self.defaults["dtype"] = torch.bfloat16 if self.on_gpu else torch.float32
        self.problems: list[Problem] = []

    def add(
        self,
        name: str,
        kv_lens: list[int],
        q_lens: list[int] | None = None,
        **options: Unpack[CaseOptions],
    ) -> None:
        options = self.defaults | options
        if self.kernel == "paged_decode":
            options["host_kv_lens"] = kv_lens
        build = partial(make_case, self.kernel, kv_lens, q_lens, **options)
        self.problems.append(Problem(name, build))


def problems(kernel: str, size: Size) -> list[Problem]:
    """The first problem of each kernel is the one that tiles are tuned on."""
    listed = _ProblemList(kernel, size)
    if size == "toy":
        listed.add("toy", [40, 40], q_lens=[8, 8] if kernel == "chunked_prefill" else None)
        listed.add("toy-ragged", [30, 9])
    elif kernel == "ragged_prefill":
        _add_prompts(listed)
    elif kernel == "chunked_prefill":
        _add_chunks(listed)
    else:
        _add_decodes(listed)
    return listed.problems


def _add_prompts(listed: _ProblemList) -> None:
    if listed.on_gpu:
        shapes = [(4, 4096), (16, 1024), (1, 16384)]
        skewed = heavy_tailed_lengths(32, mean=512)
    else:
        shapes = [(2, 1024), (16, 128)]
        skewed = heavy_tailed_lengths(12, mean=128)
    for seqs, length in shapes:
        listed.add(f"{seqs}x{length}", [length] * seqs)
    listed.add("heavy-tailed", skewed)
    for name, dtype in listed.other_dtypes.items():
        listed.add(f"4x1024-{name}", [1024] * 4, dtype=dtype)


def _add_chunks(listed: _ProblemList) -> None:
    context = 8192 if listed.on_gpu else 1024
    chunks = (2048, 512, 128) if listed.on_gpu else (512, 128, 32)
    for chunk in chunks:
        listed.add(f"{chunk}-over-{context}", [context + chunk], [chunk])
    longest = chunks[0]
    listed.add(f"{longest}-over-{context}-block256", [context + longest], [longest], block_size=256)
    skewed = heavy_tailed_lengths(8, mean=context // 4)
    listed.add("heavy-tailed", [length + 64 for length in skewed], [64] * 8)
    for name, dtype in listed.other_dtypes.items():
        listed.add(f"512-over-{context}-{name}", [context + 512], [512], dtype=dtype)


def _add_decodes(listed: _ProblemList) -> None:
    length = 8192 if listed.on_gpu else 1024
    listed.add(f"64x{length}", [length] * 64)
    for block_size in (1, 256):
        listed.add(f"64x{length}-block{block_size}", [length] * 64, block_size=block_size)
    listed.add(f"64x{length}-int8", [length] * 64, kv_dtype=torch.int8)
    listed.add("1x8192", [8192])
    listed.add("heavy-tailed", heavy_tailed_lengths(64 if listed.on_gpu else 32, mean=length // 4))
    for name, dtype in listed.other_dtypes.items():
        listed.add(f"16x{length}-{name}", [length] * 16, dtype=dtype)


def checked_write(backend: ModuleType, write: Write, device: torch.device) -> CheckedWrite:
    """A cache write that has been compared with the reference's."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    kv_dtype = write.kv_dtype or dtype
    kv_heads = HEADS["kv_heads"]
    dim = HEADS["dim"]
    block_size = 16
    k, v = torch.randn(2, write.tokens, kv_heads, dim, device=device, dtype=dtype)
    placement = shuffled_blocks([write.tokens], block_size)
    slots = placement.slots.to(device)
    shape = (placement.num_blocks, block_size, kv_heads, dim)

    expected = poisoned_cache(shape, kv_dtype, str(device))
    expected.write(reference, k, v, slots)
    cache = poisoned_cache(shape, kv_dtype, str(device))
    run = partial(cache.write, backend, k, v, slots)
    run()
    if not cache.has_the_bits_of(expected):
        raise AssertionError("the cache write differs from the reference")
    return CheckedWrite(run, moved_bytes=2 * k.numel() * (dtype.itemsize + kv_dtype.itemsize))
