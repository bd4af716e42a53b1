"""Timing, ceilings and checking, shared by the pytest benchmarks and the GPU suite."""

import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.tolerance import assert_matches

CHECKED_QUERIES = 32


class Ceilings(NamedTuple):
    read_bytes_per_s: float
    copy_bytes_per_s: float  # read and written
    flops_per_s: float


class Stopwatch:
    """On a GPU: device events around a call, with a cold L2 and the launch's host time hidden."""

    def __init__(self, device: torch.device) -> None:
        self._flush = (
            torch.empty(2**28, dtype=torch.int8, device=device) if device.type == "cuda" else None
        )
        self.total = 0.0

    def time(self, call: Callable[[], object]) -> float:
        if self._flush is None:
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        else:
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._flush.zero_()
            torch.cuda._sleep(2_000_000)  # about a millisecond, in which the host queues the call
            before.record()
            call()
            after.record()
            after.synchronize()
            seconds = before.elapsed_time(after) / 1000
        self.total += seconds
        return seconds

    def median(self, call: Callable[[], object], rounds: int = 9) -> float:
        call()
        return statistics.median(self.time(call) for _ in range(rounds))


def stream_source(device: torch.device, toy: bool = False) -> Tensor:
    """Far larger than any cache."""
    return torch.ones(2**12 if toy else 2**29 if device.type == "cuda" else 2**27, device=device)


def measure_ceilings(device: torch.device, dtype: torch.dtype, toy: bool = False) -> Ceilings:
    stopwatch, on_gpu = Stopwatch(device), device.type == "cuda"
    source = stream_source(device, toy)
    target, side = torch.empty_like(source), 64 if toy else 8192 if on_gpu else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    products: list[Callable[[], object]] = [lambda: matrix @ matrix]
    # Often much faster than the default BLAS. It has no 16-bit kernels for a CPU with only AVX2.
    if not on_gpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(
            lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
        )
    return Ceilings(
        source.nbytes / stopwatch.median(source.sum),
        2 * source.nbytes / stopwatch.median(lambda: target.copy_(source)),
        2 * side**3 / min(map(stopwatch.median, products)),
    )


def contexts(case: Case) -> list[tuple[Tensor, Tensor]]:
    """Each sequence's keys and values, (tokens, KV heads, dim), gathered and dequantised."""
    q, k, v = case.arguments[:3]
    if case.kernel == "ragged_prefill":
        return list(zip(k.split(list(case.kv_lens)), v.split(list(case.kv_lens)), strict=True))

    def gather(cache: Tensor, scales: Tensor | None, blocks: Tensor, length: int) -> Tensor:
        blocks = blocks[: -(-length // cache.shape[1])]
        rows = (
            cache[blocks] if scales is None else cache[blocks].float() * scales[blocks][..., None]
        )
        return rows.flatten(0, 1)[:length].to(q.dtype)

    scales = (case.options.get("k_scale"), case.options.get("v_scale"))
    return [
        (gather(k, scales[0], *seq), gather(v, scales[1], *seq))
        for seq in zip(case.arguments[3], case.kv_lens, strict=True)
    ]


def check(case: Case, out: Tensor) -> None:
    """The tolerance rule on the first and last queries of three sequences: all would not fit in float64."""
    starts, keys = list(accumulate(case.q_lens, initial=0)), contexts(case)
    for seq in {0, len(keys) - 1, max(range(len(keys)), key=case.kv_lens.__getitem__)}:
        for end in {min(CHECKED_QUERIES, case.q_lens[seq]), case.q_lens[seq]}:
            rows = slice(starts[seq] + max(0, end - CHECKED_QUERIES), starts[seq] + end)
            q, visible = case.arguments[0][rows], case.kv_lens[seq] - case.q_lens[seq] + end
            offsets = (torch.tensor([0, length], device=q.device) for length in (len(q), visible))
            arguments = (q, *(x[:visible] for x in keys[seq]), *offsets)
            assert_matches(Case("ragged_prefill", [len(q)], [visible], arguments, {}), out[rows])


def rates(flops: float, moved_bytes: float, seconds: float, ceilings: Ceilings) -> dict[str, Any]:
    return {
        "ms": 1000 * seconds,
        "tflop_per_s": flops / seconds / 1e12,
        "gb_per_s": moved_bytes / seconds / 1e9,
        "of_matmul_ceiling": flops / seconds / ceilings.flops_per_s,
        "of_read_ceiling": moved_bytes / seconds / ceilings.read_bytes_per_s,
        "of_copy_ceiling": moved_bytes / seconds / ceilings.copy_bytes_per_s,
    }
