"""Faults that have shipped in other attention kernels, as cases that rule each kind out."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from batchline_kernels.options import KERNELS, LATENT
from batchline_kernels.verification.problems import WRITE, Problem

PREFILLS = ("ragged_prefill", "chunked_prefill")
CHUNKED = ("chunked_prefill",)
PAGED = ("chunked_prefill", "paged_decode")


class Fault(NamedTuple):
    name: str
    problem: Problem


def known_faults() -> Iterator[Fault]:
    yield from _masks()
    yield from _trees()
    yield from _scores()
    yield from _shapes()
    yield from _addresses()


def _masks() -> Iterator[Fault]:
    yield from _row("one key, and NaN in every other slot", PAGED, [1], None, "own_value", heads=2)
    yield from _row("an empty batch", (*KERNELS, WRITE), [])
    yield from _row("an empty sequence", KERNELS, [1, 0], [1, 1], "empty_row")
    yield from _row("the LSE of an empty sequence", KERNELS, [1, 0], [1, 1], return_lse=True)
    yield from _row("two empty splits", ["paged_decode"], [1, 0], None, "empty_row", num_splits=2)
    yield from _row("a chunk shorter than its context", PREFILLS, [100], [30])
    yield from _row("a window of two keys", KERNELS, [3], [1], "last_two_keys", window=2)
    yield from _row("NaN before the window", KERNELS, [32], [1], "nan_before_window", window=16)
    for length in (32, 150):
        name = f"a wholly masked first tile in {length} rows"
        yield from _row(name, PREFILLS, [length], None, "own_value", heads=2, window=1)


def _trees() -> Iterator[Fault]:
    name = "a second root, which does not see the first"
    yield from _row(name, CHUNKED, [3], None, "own_value", heads=2, parents="roots")
    yield from _row("a tree after another chunk", CHUNKED, [70, 40], [9, 12], parents="random")
    yield from _row("a tree of more than 64 tokens", CHUNKED, [90], [80], parents="deep")
    name = "a long chain that ends in a tree"
    yield from _row(name, CHUNKED, [290], [280], heads=1, kv_heads=1, parents="drafted")
    name = "a window that counts by depth"
    yield from _row(name, CHUNKED, [130], [70], parents="binary", window=9)
    name = "ALiBi that counts by depth"
    yield from _row(name, CHUNKED, [40], [12], parents="binary", alibi_slopes="heads")


def freed_block_faults() -> Iterator[Fault]:
    """Yield the faults of reading freed blocks, which only our own kernels are held to.

    The first window begins on a block, and most others inside one.
    """
    for name, cached, window, settings in (
        ("freed blocks behind the window", 160, 81, {}),
        ("freed blocks behind a split window", 800, 600, {"heads": 1, "kv_heads": 1}),
        ("freed blocks of one slot", 40, 7, {"block_size": 1}),
        ("freed blocks of a quantised cache", 120, 70, {"kv_dtype": "int8"}),
    ):
        for kernel, q_len in (("paged_decode", 1), ("chunked_prefill", 5)):
            lengths = ([cached + q_len, 90], [q_len, 20])
            yield from _row(name, [kernel], *lengths, "freed_blocks", window=window, **settings)
    name = "freed blocks behind a tree's window"
    yield from _row(name, CHUNKED, [170], [74], "freed_blocks", window=17, parents="random")


def head_size_faults() -> Iterator[Fault]:
    """Yield the faults of large heads and of values unlike their keys, for our own kernels."""
    for dim, value_dim in ((192, 128), (512, 512), (32, 80), (144, 144)):
        name = f"head size {dim} with values of {value_dim}"
        sizes: dict[str, Any] = {"dim": dim, "value_dim": value_dim, "dtype": "bfloat16"}
        yield from _row(name, (*KERNELS, WRITE), [70, 5], [9, 5], **sizes)
    for kv_dtype in (None, "int8"):
        name = f"split values of another size, in a cache of {kv_dtype or 'floats'}"
        sizes = {"dim": 192, "value_dim": 320} | ({"kv_dtype": kv_dtype} if kv_dtype else {})
        yield from _row(name, PAGED, [300], [2], heads=1, kv_heads=1, **sizes)


def latent_faults() -> Iterator[Fault]:
    """Yield the same kinds of fault for latent decode, and those of its shares."""
    row = partial(_row, kernels=[LATENT])
    yield from row(
        "one entry, and NaN in every other slot", kv_lens=[1], scenario="own_value", heads=1
    )
    yield from row("an empty batch", kv_lens=[])
    yield from row("an empty sequence", kv_lens=[1, 0], scenario="empty_row")
    for scenario in ("low_score", "high_score"):
        yield from row(scenario.replace("_", " "), kv_lens=[1], scenario=scenario, heads=1)
    yield from row("a table narrower than a key tile", kv_lens=[16])
    published: dict[str, Any] = {"dim": 576, "value_dim": 512, "dtype": "bfloat16"}
    yield from row("a block past 2^31", kv_lens=[16], scenario="far_block", heads=16, **published)
    yield from row("a token at offset 2^31", kv_lens=[1, 1, 1], scenario="far_token", heads=3)
    for heads in (16, 128, 20):
        yield from row(f"{heads} heads", kv_lens=[600, 5], heads=heads, **published)
    for size in (1, 24):
        yield from row(f"block size {size}", kv_lens=[70, 5], block_size=size)
    yield from row("a value that is all of its key", kv_lens=[70], value_dim=32)
    yield from row("a quantised cache", kv_lens=[600, 5], heads=32, kv_dtype="int8")
    yield from row(
        "draft tokens, causally", kv_lens=[600, 3, 40], q_lens=[4, 3, 0], heads=16, **published
    )
    yield from row("a tree of drafts", kv_lens=[600, 40], q_lens=[7, 12], parents="random")
    yield from row(
        "several sequences in a share, and a sequence in several",
        kv_lens=[9, 0, 700, 30, 1, 250, 3],
    )
    yield from row("more tiles than the planner takes at once", kv_lens=[2] * 66 + [300], heads=1)


def _scores() -> Iterator[Fault]:
    yield from _row("a score of -6e4", KERNELS, [1], None, "low_score", heads=2)
    yield from _row("a score of 6e4", KERNELS, [1], None, "high_score", heads=2)
    name = "a score of 5000 under a softcap"
    yield from _row(name, KERNELS, [1], None, "capped_score", heads=2, softcap=50.0)


def _shapes() -> Iterator[Fault]:
    for heads in (32, 5, 7, 3, 71):
        yield from _row(f"{heads}:1 heads", KERNELS, [70, 5], [9, 5], heads=heads, kv_heads=1)
    for dim in (16, 80, 96, 256):
        yield from _row(f"head size {dim}", (*KERNELS, WRITE), [70, 5], [9, 5], dim=dim)
    for size in (1, 24, 48):
        yield from _row(f"block size {size}", (*PAGED, WRITE), [70, 5], [9, 5], block_size=size)


def _addresses() -> Iterator[Fault]:
    yield from _row("a table narrower than a key tile", PAGED, [16], [3])
    large_blocks = {"heads": 8, "kv_heads": 8, "dim": 128}
    yield from _row("block id 131072", PAGED, [16], [5], "far_block", **large_blocks)
    yield from _row("block id 131072", [WRITE], [16], None, "far_write", **large_blocks)
    for axis in ("token", "head"):
        name = f"a {axis} at offset 2^31"
        yield from _row(name, KERNELS, [1, 1, 1], None, f"far_{axis}", heads=3, kv_heads=3)


def _row(
    name: str,
    kernels: Sequence[str],
    kv_lens: list[int],
    q_lens: list[int] | None = None,
    scenario: str = "reference",
    **settings: object,
) -> Iterator[Fault]:
    for kernel in kernels:
        own_q_lens = q_lens if kernel in (*PREFILLS, LATENT) else None
        yield Fault(name, Problem(kernel, kv_lens, own_q_lens, settings, scenario))
