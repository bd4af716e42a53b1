"""The keyword options that every attention function takes, in every backend."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

KERNELS = ("ragged_prefill", "chunked_prefill", "paged_decode")
HOPPER_PREFILL = "hopper_prefill"  # the Gluon kernel that serves both prefills
LATENT = "latent_decode"
HEAD_SIZES = (64, 128, 256, 512)  # those that have tiles; a head is given the next one up
UNBOUNDED = 2**30  # longer than any sequence, and small enough to add to a position in int32

# The output, and with `return_lse` also the natural log-sum-exp of the scores, (heads, tokens).
Result = Tensor | tuple[Tensor, Tensor]
# f(score, head, q_position, k_position) returns a new score, or -inf to hide the key. It gets the
# scaled score, after softcap and ALiBi. Triton's kernels take a `triton.jit` function, and the
# reference a PyTorch one. The arguments are tensors that broadcast together.
ScoreMod = Callable[..., Any]


class Tile(NamedTuple):
    """The work that a Triton program takes at a time."""

    rows: int  # (token, query head) pairs of one KV head
    keys: int
    warps: int
    stages: int  # depth of the K and V pipeline


class Options(TypedDict, total=False):
    scale: float | None  # default 1 / sqrt(head size)
    causal: bool  # default True; aligned bottom-right
    window: int | None  # keys seen, up to and including the query's own position
    lookahead: int | None  # keys seen after it, when not causal
    softcap: float | None
    alibi_slopes: Tensor | None  # (heads,) or (seqs, heads)
    sinks: Tensor | None  # (heads,): a logit that joins the softmax and has no value
    score_mod: ScoreMod | None
    return_lse: bool
    check: bool  # also validate lengths and block ids, which waits for the device
    tile: Tile | None  # replaces the tile table's entry


class PagedOptions(Options, total=False):
    k_scale: Tensor | None  # (blocks, block size, KV heads), for an FP8 or INT8 cache
    v_scale: Tensor | None


class ChunkOptions(PagedOptions, total=False):
    # (tokens,): each one's parent within its own chunk, or -1. A token then sees the cached
    # context, its ancestors and itself, and its position follows its depth.
    parents: Tensor | None


class DecodeOptions(PagedOptions, total=False):
    num_splits: int | None  # the most KV splits of a sequence
    batch_invariant: bool
    host_kv_lens: Sequence[int] | None  # a host copy of kv_lens, for a better split plan
    # (seqs, KV heads, n): the only blocks to attend to, as positions in the sequence's row of the
    # block table. They are distinct and in any order, and -1 is skipped.
    selected_blocks: Tensor | None


class LatentOptions(TypedDict, total=False):
    scale: float | None  # default 1 / sqrt(entry size); a model's is that of its expanded keys
    return_lse: bool
    check: bool
    tile: Tile | None
    kv_scale: Tensor | None  # (blocks, block size), for an FP8 or INT8 cache
    # (seqs + 1,): with it `q` is packed, and each sequence has its newest few tokens as queries.
    cu_seqlens_q: Tensor | None
    parents: Tensor | None  # as in `ChunkOptions`; it needs `cu_seqlens_q`


@dataclass(frozen=True)
class Features:
    """Options with their defaults filled in. Causal attention is a lookahead of zero."""

    scale: float
    window: int | None = None
    lookahead: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    parents: Tensor | None = None
    score_mod: ScoreMod | None = None
    selected_blocks: Tensor | None = None
    return_lse: bool = False
    check: bool = False
    tile: Tile | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    host_kv_lens: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_positive("scale", self.scale)
        _check_positive("softcap", self.softcap)
        _check_count("window", self.window, minimum=1)
        _check_count("lookahead", self.lookahead, minimum=0)
        _check_count("num_splits", self.num_splits, minimum=1)
        if self.score_mod is not None and not callable(self.score_mod):
            raise ValueError(f"score_mod must be a function, got {self.score_mod!r}")
        if self.batch_invariant and self.num_splits is not None:
            raise ValueError(
                "num_splits cannot be set with batch_invariant, which fixes the splits"
            )


def is_triton_function(function: object) -> bool:
    """Return whether `triton.jit` made it, without importing Triton."""
    return type(function).__module__.startswith("triton.")


def refuse_unknown(options: Mapping[str, object], accepted: frozenset[str]) -> None:
    if unknown := options.keys() - accepted:
        raise TypeError(
            f"unexpected option {min(unknown)!r}; this function takes {sorted(accepted)}"
        )


def resolve(options: Options, accepted: frozenset[str], head_dim: int) -> Features:
    refuse_unknown(options, accepted)
    fields = dict(options)
    if fields.pop("causal", True):
        if fields.get("lookahead"):
            raise ValueError("lookahead needs causal=False")
        fields["lookahead"] = 0
    elif fields.get("parents") is not None:
        raise ValueError("parents needs causal=True")
    if fields.get("scale") is None:
        fields["scale"] = head_dim**-0.5
    return Features(**fields)  # type: ignore[arg-type]


def _check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def _check_count(name: str, value: int | None, minimum: int) -> None:
    if value is not None and (not isinstance(value, int) or value < minimum):
        raise ValueError(f"{name} must be an integer from {minimum}, or None; got {value!r}")
