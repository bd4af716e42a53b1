"""The kernels around attention: three implementations, and each kernel's inputs and check."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.model.operations import GroupedLinear, Operations
from batchline.runtime.kv_cache import CacheWriter, KvCache, TwoPassWriter
from batchline_kernels import layer_reference, reference
from batchline_kernels.layer_reference import Draws, Rotation
from batchline_kernels.verification.caches import Cache, poisoned_cache, shuffled_blocks
from batchline_kernels.verification.tolerance import assert_within_rule
from harness.timing import Call

EPS = 1e-5
BLOCK_SIZE = 16
EXPERTS = 16
ACTIVE_EXPERTS = 2


class KernelCall(NamedTuple):
    """One implementation of any kernel on one problem, ready to be checked and then timed."""

    run: Call  # may overwrite its inputs, with values of a like size
    check: Callable[[], None]  # runs once, and compares with the reference
    moved_bytes: int  # the minimum: each input read once, each result written once
    flops: int = 0
    setting: str | None = None  # the one that a peer was fastest with


class FusedShape(NamedTuple):
    """The sizes of a kernel's inputs. The defaults are Llama-3-8B's."""

    rows: int
    dtype: torch.dtype
    hidden: int = 4096
    intermediate: int = 14336
    vocab: int = 128256
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    kv_dtype: torch.dtype | None = None
    head_norm: bool = False
    expert_width: int = 768  # Qwen3-30B-A3B's


class FusedKernels(NamedTuple):
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    writer: Callable[[KvCache, int], CacheWriter]  # of `rotate_and_store`
    silu_and_multiply: Callable[[Tensor], Tensor]
    gumbel_max: Callable[[Tensor, Draws], Tensor]
    grouped_linear: Callable[[Tensor, Tensor | None], GroupedLinear]


def plain_kernels() -> FusedKernels:
    return FusedKernels(
        add_and_norm=layer_reference.add_and_norm,
        writer=partial(TwoPassWriter, Operations(), reference),
        silu_and_multiply=layer_reference.silu_and_multiply,
        gumbel_max=layer_reference.gumbel_max,
        grouped_linear=Operations().grouped_linear,
    )


def triton_kernels() -> FusedKernels:
    from batchline.runtime.backends.triton_backend import TritonOperations
    from batchline_kernels.gpu.layers.add_and_norm import add_and_norm
    from batchline_kernels.gpu.layers.gumbel_max import gumbel_max
    from batchline_kernels.gpu.layers.rotate_and_store import RotateAndStore
    from batchline_kernels.gpu.layers.silu_and_multiply import silu_and_multiply
    from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS

    return FusedKernels(
        add_and_norm=add_and_norm,
        writer=lambda cache, heads: RotateAndStore(*cache, heads),
        silu_and_multiply=silu_and_multiply,
        gumbel_max=gumbel_max,
        grouped_linear=TritonOperations(ROW_TILE_ELEMENTS).grouped_linear,
    )


def cpu_kernels() -> FusedKernels:
    from batchline.runtime.backends.cpu_backend import CpuOperations
    from batchline_kernels import cpu

    operations = CpuOperations()
    return FusedKernels(
        add_and_norm=operations.add_and_norm,
        writer=partial(TwoPassWriter, operations, cpu),
        silu_and_multiply=operations.gate,
        gumbel_max=layer_reference.gumbel_max,  # the CPU backend samples in plain PyTorch
        grouped_linear=operations.grouped_linear,
    )


class _Normals:
    """Draws seeded normal tensors, so that every implementation gets the same inputs."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._dtype = dtype
        self._device = device

    def __call__(self, *size: int) -> Tensor:
        if self._device == "meta":  # to compile for, where values would only take time
            return torch.empty(size, dtype=self._dtype, device=self._device)
        return torch.randn(size, generator=self._generator).to(self._device, self._dtype)


def add_and_norm_case(kernels: FusedKernels, shape: FusedShape, device: str) -> KernelCall:
    normals = _Normals(shape.dtype, device)
    residual = normals(shape.rows, shape.hidden)
    update = normals(shape.rows, shape.hidden)
    weight = normals(shape.hidden)
    run = partial(kernels.add_and_norm, residual, update, weight, EPS)

    def check() -> None:
        summed = residual.clone()
        plain = layer_reference.add_and_norm(summed, update, weight, EPS)
        exact = layer_reference.add_and_norm(summed.double(), None, weight.double(), EPS)
        assert_within_rule("the norm", run(), plain=plain, exact=exact)
        if not torch.equal(residual, summed):
            raise AssertionError("the residual differs from the reference's")

    return KernelCall(run, check, moved_bytes=4 * residual.nbytes + weight.nbytes)


def rotate_and_store_case(kernels: FusedKernels, shape: FusedShape, device: str) -> KernelCall:
    normals = _Normals(shape.dtype, device)
    rotated = shape.heads + shape.kv_heads
    qkv = normals(shape.rows, rotated + shape.kv_heads, shape.dim)
    angles = normals(shape.rows, 1, shape.dim // 2)
    rotation = Rotation(
        cos=torch.cat([angles.cos(), angles.cos()], -1),
        sin=torch.cat([-angles.sin(), angles.sin()], -1),
        norm_weight=normals(rotated, shape.dim) if shape.head_norm else None,
        eps=EPS,
    )
    cache, slots = _empty_cache(shape, device)
    run = partial(kernels.writer(KvCache(*cache), shape.heads), qkv, rotation, slots.int())

    def check() -> None:
        values = qkv[:, rotated:].clone()
        plain = layer_reference.rotate(qkv[:, :rotated], rotation)
        exact = layer_reference.rotate(qkv[:, :rotated].double(), rotation)
        qk = run()
        assert_within_rule("the rotation", qk, plain=plain, exact=exact)
        _check_cache(cache, shape, qk[:, shape.heads :], values)

    read = qkv.nbytes + rotation.cos.nbytes + rotation.sin.nbytes
    cached = 2 * shape.rows * shape.kv_heads * shape.dim * cache.k.element_size()
    return KernelCall(run, check, moved_bytes=read + qkv[:, :rotated].nbytes + cached)


def silu_and_multiply_case(kernels: FusedKernels, shape: FusedShape, device: str) -> KernelCall:
    gate_up = _Normals(shape.dtype, device)(shape.rows, 2 * shape.intermediate)
    run = partial(kernels.silu_and_multiply, gate_up)

    def check() -> None:
        plain = layer_reference.silu_and_multiply(gate_up)
        exact = layer_reference.silu_and_multiply(gate_up.double())
        assert_within_rule("the product", run(), plain=plain, exact=exact)

    return KernelCall(run, check, moved_bytes=gate_up.nbytes * 3 // 2)


def gumbel_max_case(kernels: FusedKernels, shape: FusedShape, device: str) -> KernelCall:
    logits = _Normals(shape.dtype, device)(shape.rows, shape.vocab)
    best = logits.amax(1).float()
    rows = torch.arange(shape.rows, dtype=torch.int32, device=device)
    draws = Draws(
        rows=rows,
        keys=torch.stack([rows, ~rows], 1),
        inverse_temperatures=torch.ones_like(best),
        best_logits=best,
        floors=torch.full_like(best, -torch.inf),
        last_ties=torch.full_like(rows, shape.vocab),
    )
    run = partial(kernels.gumbel_max, logits, draws)

    def check() -> None:
        if not torch.equal(run(), layer_reference.gumbel_max(logits, draws)):
            raise AssertionError("the sampled tokens differ from the reference's")

    return KernelCall(run, check, moved_bytes=logits.nbytes)


def grouped_matmul_case(kernels: FusedKernels, shape: FusedShape, device: str) -> KernelCall:
    normals = _Normals(shape.dtype, device)
    x = normals(shape.rows, shape.hidden)
    weights = normals(EXPERTS, 2 * shape.expert_width, shape.hidden) / shape.hidden**0.5
    chosen = _Normals(torch.float32, "cpu")(shape.rows, EXPERTS).topk(ACTIVE_EXPERTS).indices
    groups = layer_reference.group_by_expert(chosen.to(device), EXPERTS)
    run = partial(kernels.grouped_linear(weights, None), x, groups)

    def check() -> None:
        plain = layer_reference.grouped_matmul(x, groups, weights, None)
        exact = layer_reference.grouped_matmul(x.double(), groups, weights.double(), None)
        assert_within_rule("the product", run(), plain=plain, exact=exact)

    read = x.nbytes + len(chosen.unique()) * weights[0].nbytes
    written = chosen.numel() * weights.shape[1] * x.element_size()
    return KernelCall(run, check, moved_bytes=read + written)


FUSED_CASES = {
    "add_and_norm": add_and_norm_case,
    "rotate_and_store": rotate_and_store_case,
    "silu_and_multiply": silu_and_multiply_case,
    "gumbel_max": gumbel_max_case,
    "grouped_matmul": grouped_matmul_case,
}


def cache_write_case(backend: ModuleType, shape: FusedShape, device: str) -> KernelCall:
    k, v = _Normals(shape.dtype, device)(2, shape.rows, shape.kv_heads, shape.dim)
    cache, slots = _empty_cache(shape, device)
    run = partial(cache.write, backend, k, v, slots)

    def check() -> None:
        run()
        _check_cache(cache, shape, k, v)

    return KernelCall(run, check, moved_bytes=2 * (k.nbytes + k.numel() * cache.k.element_size()))


def _empty_cache(shape: FusedShape, device: str) -> tuple[Cache, Tensor]:
    """Return a poisoned cache, and a slot in it for each row."""
    placement = shuffled_blocks([shape.rows], BLOCK_SIZE)
    size = (placement.num_blocks, BLOCK_SIZE, shape.kv_heads, shape.dim)
    return poisoned_cache(size, shape.kv_dtype or shape.dtype, device), placement.slots.to(device)


def _check_cache(cache: Cache, shape: FusedShape, k: Tensor, v: Tensor) -> None:
    expected, slots = _empty_cache(shape, str(k.device))
    expected.write(reference, k, v, slots)
    if not cache.has_the_bits_of(expected):
        raise AssertionError("the cache differs from the reference's")
