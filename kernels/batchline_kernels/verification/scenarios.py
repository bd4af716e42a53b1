"""What is done with a case: most go to the reference, and the rest plant values or move tensors.

Some move a tensor's elements past offset 2^31, which on a CPU takes almost no memory.
"""

import mmap
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import psutil
import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.verification.caches import Cache, poisoned_cache, same_bits, shuffled_blocks
from batchline_kernels.verification.cases import Case, Pages
from batchline_kernels.verification.problems import WRITE, Problem

# Relative to a vector's largest element. A scale may differ in its last bit, and then so may a tie.
QUANTISED_SLACK = 1e-5

HEADROOM_BYTES = 3 * 2**30  # less than any copy of a tensor that reaches offset 2^31


class Subject(Protocol):
    """The kernels under test: a backend of ours, or a user's file.

    Each method raises an AssertionError for a fault that it sees.
    """

    device: str

    def run(self, case: Case) -> Tensor: ...

    def verify(self, case: Case) -> Tensor:
        """Run the case, and hold the result to an oracle."""

    def verify_variant(self, case: Case, variant: Case) -> None:
        """Check a variant with the case's answer, which is too large or poisoned for the oracle."""

    def write(self, cache: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None: ...


def check_problem(subject: Subject, problem: Problem, case: Case | None = None) -> None:
    """Raise an AssertionError if the subject is wrong. `case` is the problem, if already built."""
    case = case or problem.build(subject.device)
    if problem.kernel == WRITE and problem.scenario == "reference":
        _verify_write(subject, case)
    else:
        SCENARIOS[problem.scenario](subject, case)


def _keys(case: Case) -> tuple[Tensor, ...]:
    """Return an index into the case's K and V of the first sequence's keys, in order."""
    position = torch.arange(case.kv_lens[0], device=case.k.device)
    if case.pages is None:
        return (position,)
    block_size = case.k.shape[1]
    return case.pages.block_table[0].long()[position // block_size], position % block_size


def _own_value(subject: Subject, case: Case) -> None:
    """Check that a query which sees only one key returns that key's value."""
    torch.testing.assert_close(subject.verify(case), case.v[_keys(case)])


def _empty_row(subject: Subject, case: Case) -> None:
    out = subject.verify(case)
    if not out[0].any() or out[1].any():
        raise AssertionError("the sequence with no key must give zeros, and the other must not")


def _last_two_keys(subject: Subject, case: Case) -> None:
    case.q.zero_()
    case.v[_keys(case)] = case.v.new_tensor([100, 2, 4]).view(3, 1, 1)
    if not (subject.run(case) == 3).all():
        raise AssertionError("equal scores on the values 100, 2 and 4 must give 3")


def _nan_before_window(subject: Subject, case: Case) -> None:
    unseen = tuple(index[:16] for index in _keys(case))
    poisoned = replace(case, k=case.k.clone(), v=case.v.clone())
    poisoned.k[unseen] = torch.nan
    poisoned.v[unseen] = torch.nan
    subject.verify_variant(case, poisoned)


def _freed_blocks(subject: Subject, case: Case) -> None:
    """Poison the blocks wholly behind every query's window, as another request may own them."""
    assert case.pages is not None
    window = case.options["window"] or 0
    freed = torch.zeros(len(case.k), dtype=torch.bool, device=case.k.device)
    for blocks, q_len, kv_len in zip(
        case.pages.block_table, case.q_lens, case.kv_lens, strict=True
    ):
        first_seen = max(0, kv_len - q_len + 1 - window)
        freed[blocks[: first_seen // case.k.shape[1]].long()] = True

    def poisoned(stored: Tensor) -> Tensor:
        stored = stored.clone()
        stored[freed] = torch.nan if stored.is_floating_point() else -128
        return stored

    options = case.options.copy()
    for name in ("k_scale", "v_scale"):
        if isinstance(scales := options.get(name), Tensor):
            options[name] = poisoned(scales)
    variant = replace(case, k=poisoned(case.k), v=poisoned(case.v), options=options)
    subject.verify_variant(case, variant)


def _lone_key(subject: Subject, case: Case, score: float) -> None:
    case.q.fill_(score / case.q.shape[2] ** 0.5)
    case.k[_keys(case)] = 1
    torch.testing.assert_close(subject.run(case), case.v[_keys(case)])


def _far_cache(case: Case) -> tuple[Cache, int]:
    """Return a cache like the case's, and the id of its block that starts 2^31 elements in."""
    block_elements = case.k[0].numel()
    block = -(-(2**31) // block_elements)
    pool = _untouched((block + 2) * block_elements, like=case.k).view(-1, *case.k.shape[1:])
    return Cache(
        k=pool[:-1], v=pool[1:, ..., : case.v.shape[-1]], k_scale=None, v_scale=None
    ), block


def _far_block(subject: Subject, case: Case) -> None:
    assert case.pages is not None
    cache, block = _far_cache(case)
    own_block = case.pages.block_table[0, 0]
    cache.k[block] = case.k[own_block]
    cache.v[block] = case.v[own_block]
    pages = case.pages._replace(block_table=torch.full_like(case.pages.block_table, block))
    subject.run(case)  # whatever it loads on its first call is not held to the limit
    with _refusing_copies(case.k):
        subject.verify_variant(case, replace(case, k=cache.k, v=cache.v, pages=pages))


def _far_write(subject: Subject, case: Case) -> None:
    _verify_write(subject, case)
    cache, block = _far_cache(case)
    k = case.k[_keys(case)]
    v = case.v[_keys(case)]
    slots = block * case.k.shape[1] + torch.arange(len(k), dtype=torch.int32, device=k.device)
    with _refusing_copies(case.k):
        subject.write(cache, k, v, slots)
    if not (torch.equal(cache.k[block, : len(k)], k) and torch.equal(cache.v[block, : len(v)], v)):
        raise AssertionError(f"block {block} does not hold what was written to its slots")


def _far_rows(subject: Subject, case: Case, axis: int) -> None:
    """Put the third token or head at offset 2^31, as row 262144 would be at stride 8192."""
    memory = _untouched(2**31 + 4096, like=case.q)
    strides = [case.q.shape[2], case.q.shape[2], 1]
    strides[axis] = 2**30

    def spread(rows: Tensor, offset: int) -> Tensor:
        return memory.as_strided(rows.shape, strides, offset).copy_(rows)

    large = replace(case, q=spread(case.q, 0))
    if case.pages is None:
        large = replace(large, k=spread(case.k, 1024), v=spread(case.v, 2048))
    subject.verify_variant(case, large)


def _alone_and_together(subject: Subject, case: Case) -> None:
    assert case.pages is not None
    together = subject.verify(case)
    for seq, length in enumerate(case.kv_lens):
        own = slice(seq, seq + 1)
        blocks = -(-length // case.k.shape[1])
        pages = Pages(case.pages.block_table[own, :blocks], case.pages.kv_lens[own])
        alone = replace(case, q_lens=[1], kv_lens=[length], q=case.q[own], pages=pages)
        if not torch.equal(subject.run(alone), together[own]):
            raise AssertionError(f"sequence {seq} gives other bits alone than in its batch")


def _verify_write(subject: Subject, case: Case) -> None:
    """Write the case's tokens, skipping some, and hold the cache to the reference's."""
    _, block_size, kv_heads, dim = case.k.shape
    placement = shuffled_blocks(case.kv_lens, block_size)
    slots = placement.slots.to(subject.device, torch.int32)
    slots[3::7] = -1
    strided = not case.k.is_contiguous()
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(-3, 3, len(slots))[:, None, None]
    value_dim = case.v.shape[-1]
    values = torch.randn(len(slots), 2 * kv_heads, max(dim, value_dim), generator=generator)
    fused = (values * magnitudes).to(case.q)
    fused[5:6] = 0
    halves = (fused[:, :kv_heads, :dim], fused[:, kv_heads:, :value_dim])
    k, v = (half if strided else half.contiguous() for half in halves)

    shape = (placement.num_blocks, block_size, kv_heads, dim)
    expected = poisoned_cache(shape, case.k.dtype, subject.device, strided, value_dim)
    expected.write(reference, k, v, slots)
    cache = poisoned_cache(shape, case.k.dtype, subject.device, strided, value_dim)
    subject.write(cache, k, v, slots)
    if cache.has_the_bits_of(expected):
        return
    if cache.k_scale is None:
        raise AssertionError("the cache differs from the reference's")
    _assert_quantised_as_well(cache, expected, k.float(), v.float(), slots)


def _assert_quantised_as_well(
    cache: Cache, expected: Cache, k: Tensor, v: Tensor, slots: Tensor
) -> None:
    """Check that the keys and the values are stored as closely as the reference stores them."""
    kept = slots >= 0
    spare = torch.ones(cache.k.shape[:2].numel(), dtype=torch.bool, device=slots.device)
    spare[slots[kept]] = False
    for mine, theirs in zip(cache, expected, strict=True):
        assert mine is not None and theirs is not None
        if not same_bits(mine.flatten(0, 1)[spare], theirs.flatten(0, 1)[spare]):
            raise AssertionError("a slot was written that `slots` does not name")

    written = (_dequantised(each, slots[kept]) for each in (cache, expected))
    for rows, stored, best in zip((k[kept], v[kept]), *written, strict=True):
        allowed = (best - rows).abs() + QUANTISED_SLACK * rows.abs().amax(-1, keepdim=True)
        if not ((stored - rows).abs() <= allowed).all():
            raise AssertionError(
                "a quantised element is further from its value than the reference's"
            )


def _dequantised(cache: Cache, slots: Tensor) -> tuple[Tensor, Tensor]:
    assert cache.k_scale is not None and cache.v_scale is not None
    k = cache.k.float() * cache.k_scale[..., None]
    v = cache.v.float() * cache.v_scale[..., None]
    return k.flatten(0, 1)[slots], v.flatten(0, 1)[slots]


def _untouched(elements: int, like: Tensor) -> Tensor:
    """Return a flat tensor whose pages, on a CPU, take no memory until they are touched."""
    if like.device.type != "cpu":
        return like.new_empty(elements)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    memory = mmap.mmap(-1, elements * like.element_size(), flags=flags)
    return torch.frombuffer(memory, dtype=like.dtype)


@contextmanager
def _refusing_copies(like: Tensor) -> Iterator[None]:
    """Limit the address space, so that copying a whole cache declines and fills no memory."""
    if like.device.type != "cpu":
        yield
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + HEADROOM_BYTES
    if limits[0] != resource.RLIM_INFINITY:
        limit = min(limit, limits[0])
    resource.setrlimit(resource.RLIMIT_AS, (limit, limits[1]))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise NotImplementedError("it copies the whole cache, which is too large") from error
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


SCENARIOS: dict[str, Callable[[Subject, Case], object]] = {
    "reference": lambda subject, case: subject.verify(case),
    "own_value": _own_value,
    "empty_row": _empty_row,
    "last_two_keys": _last_two_keys,
    "nan_before_window": _nan_before_window,
    "freed_blocks": _freed_blocks,
    "low_score": partial(_lone_key, score=-6e4),
    "high_score": partial(_lone_key, score=6e4),
    "capped_score": partial(_lone_key, score=5000),
    "far_block": _far_block,
    "far_write": _far_write,
    "far_token": partial(_far_rows, axis=0),
    "far_head": partial(_far_rows, axis=1),
    "alone_and_together": _alone_and_together,
}
