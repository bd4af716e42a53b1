"""The microbenchmarks' shapes: Llama-3-8B's heads, at sizes that suit the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from batchline_kernels import reference
from batchline_kernels.verification.cases import (
    Case,
    heavy_tailed_lengths,
    make_case,
    poisoned_cache,
    shuffled_blocks,
)

HEADS = {"heads": 32, "kv_heads": 8, "dim": 128}
TOY_HEADS = {"heads": 4, "kv_heads": 1, "dim": 64}
WRITES = [(tokens, kv_dtype) for tokens in (64, 4096) for kv_dtype in (None, torch.int8)]


class Problem(NamedTuple):
    name: str
    build: Callable[..., Case]  # takes the device


def problems(kernel: str, size: str) -> list[Problem]:
    """`size` is gpu, cpu or toy. The first problem of each kernel is the one that tiles are tuned on."""
    on_gpu = size == "gpu"
    defaults: dict[str, Any] = (TOY_HEADS if size == "toy" else HEADS) | {
        "dtype": torch.bfloat16 if on_gpu else torch.float32
    }

    def problem(
        name: str, kv_lens: list[int], q_lens: list[int] | None = None, **options: Any
    ) -> Problem:
        if kernel == "paged_decode":
            options["host_kv_lens"] = kv_lens
        return Problem(name, partial(make_case, kernel, kv_lens, q_lens, **defaults | options))

    if size == "toy":
        return [
            problem("toy", [40, 40], [8, 8] if kernel == "chunked_prefill" else None),
            problem("toy-ragged", [30, 9]),
        ]
    dtypes = {"fp16": torch.float16, "fp32": torch.float32} if on_gpu else {}
    if kernel == "ragged_prefill":
        shapes = [(4, 4096), (16, 1024), (1, 16384)] if on_gpu else [(2, 1024), (16, 128)]
        return [
            *(problem(f"{seqs}x{length}", [length] * seqs) for seqs, length in shapes),
            problem(
                "heavy-tailed",
                heavy_tailed_lengths(32, 512) if on_gpu else heavy_tailed_lengths(12, 128),
            ),
            *(problem(f"4x1024-{name}", [1024] * 4, dtype=dtype) for name, dtype in dtypes.items()),
        ]
    if kernel == "chunked_prefill":
        context, chunks = (8192, (2048, 512, 128)) if on_gpu else (1024, (512, 128, 32))
        return [
            *(problem(f"{chunk}-over-{context}", [context + chunk], [chunk]) for chunk in chunks),
            problem(
                f"{chunks[0]}-over-{context}-block256",
                [context + chunks[0]],
                [chunks[0]],
                block_size=256,
            ),
            problem(
                "heavy-tailed", [64 + n for n in heavy_tailed_lengths(8, context // 4)], [64] * 8
            ),
            *(
                problem(f"512-over-{context}-{name}", [context + 512], [512], dtype=dtype)
                for name, dtype in dtypes.items()
            ),
        ]
    length = 8192 if on_gpu else 1024
    return [
        problem(f"64x{length}", [length] * 64),
        *(
            problem(f"64x{length}-block{block}", [length] * 64, block_size=block)
            for block in (1, 256)
        ),
        problem(f"64x{length}-int8", [length] * 64, kv_dtype=torch.int8),
        problem("1x8192", [8192]),
        problem("heavy-tailed", heavy_tailed_lengths(64 if on_gpu else 32, length // 4)),
        *(
            problem(f"16x{length}-{name}", [length] * 16, dtype=dtype)
            for name, dtype in dtypes.items()
        ),
    ]


def checked_write(
    backend: Any, tokens: int, kv_dtype: torch.dtype | None, device: torch.device
) -> tuple[Callable[[], None], int]:
    """A cache write that has been compared with the reference's, and the bytes that it moves."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    k, v = torch.randn(2, tokens, HEADS["kv_heads"], HEADS["dim"], device=device, dtype=dtype)
    _, slots, blocks = shuffled_blocks([tokens], 16)
    written = []
    for module in (reference, backend):
        caches, scales = poisoned_cache((blocks, 16, *k.shape[1:]), kv_dtype or dtype, str(device))  # type: ignore[arg-type]
        write = partial(module.write_kv, k, v, *caches, slots.to(device), **scales)
        write()
        written.append([x.view(torch.uint8) for x in (*caches, *scales.values())])
    if not all(map(torch.equal, *written)):
        raise AssertionError("the cache write differs from the reference")
    return write, 2 * k.numel() * (dtype.itemsize + (kv_dtype or dtype).itemsize)
