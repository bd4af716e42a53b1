"""Holds a cache write to the reference's."""

import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.verification.caches import Cache, poisoned_cache, same_bits, shuffled_blocks
from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.subject import Subject

# Of a vector's largest element. A scale may differ in its last bit, and then so may a tie.
QUANTISED_SLACK = 1e-5


def verify_write(subject: Subject, case: Case) -> None:
    """Writes as many tokens as the case has, to an empty cache like its own. Some are skipped."""
    _, block_size, kv_heads, dim = case.k.shape
    placement = shuffled_blocks(case.kv_lens, block_size)
    slots = placement.slots.to(subject.device, torch.int32)
    slots[3::7] = -1
    strided = not case.k.is_contiguous()
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(-3, 3, len(slots))[:, None, None]
    fused = (torch.randn(len(slots), 2 * kv_heads, dim, generator=generator) * magnitudes).to(
        case.q
    )
    fused[5:6] = 0
    k, v = (half if strided else half.contiguous() for half in fused.chunk(2, dim=1))

    shape = (placement.num_blocks, block_size, kv_heads, dim)
    expected = poisoned_cache(shape, case.k.dtype, subject.device, strided)
    expected.write(reference, k, v, slots)
    cache = poisoned_cache(shape, case.k.dtype, subject.device, strided)
    subject.write(cache, k, v, slots)
    if cache.has_the_bits_of(expected):
        return
    if cache.k_scale is None:
        raise AssertionError("the cache differs from the reference's")
    _assert_quantised_as_well(cache, expected, torch.stack([k, v]).float(), slots)


def _assert_quantised_as_well(cache: Cache, expected: Cache, rows: Tensor, slots: Tensor) -> None:
    """rows: (K and V, tokens, KV heads, dim)"""
    kept = slots >= 0
    spare = torch.ones(cache.k.shape[:2].numel(), dtype=torch.bool, device=slots.device)
    spare[slots[kept]] = False
    for mine, theirs in zip(cache, expected, strict=True):
        assert mine is not None and theirs is not None
        if not same_bits(mine.flatten(0, 1)[spare], theirs.flatten(0, 1)[spare]):
            raise AssertionError("a slot was written that `slots` does not name")

    rows = rows[:, kept]
    error = (_read(cache, slots[kept]) - rows).abs()
    allowed = (_read(expected, slots[kept]) - rows).abs()
    allowed += QUANTISED_SLACK * rows.abs().amax(-1, keepdim=True)
    if not (error <= allowed).all():
        raise AssertionError("a quantised element is further from its value than the reference's")


def _read(cache: Cache, slots: Tensor) -> Tensor:
    assert cache.k_scale is not None and cache.v_scale is not None
    k = cache.k.float() * cache.k_scale[..., None]
    v = cache.v.float() * cache.v_scale[..., None]
    return torch.stack([k, v]).flatten(1, 2)[:, slots]
