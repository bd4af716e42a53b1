import inspect

import pytest
import torch

from batchline_kernels.flash_api import flash_attn_varlen_func, flash_attn_with_kvcache
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, case_for


def dense_attention(q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None):
    """flash-attn's documented rule for one sequence, written without the package's reference."""
    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, dim=1)
    v = v.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    position = torch.arange(len(k) - len(q), len(k), device=DEVICE)
    ahead = torch.arange(len(k), device=DEVICE) - position[:, None]
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size
    if causal:
        right = 0
    if left >= 0:
        scores.masked_fill_(ahead < -left, -torch.inf)
    if right >= 0:
        scores.masked_fill_(ahead > right, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_signatures_are_those_of_flash_attn_2_8_3():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(
            p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters
        )

    assert described(flash_attn_varlen_func) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p=0.0 "
        "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None "
        "deterministic=False return_attn_probs=False block_table=None"
    )
    assert described(flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (4, 2)}, {"causal": True, "window_size": (0, 9)}],
)
def test_varlen(paged, options):
    packed = case_for("triton", "ragged_prefill", [40, 9], [12, 9])
    case = case_for("triton", "chunked_prefill", [40, 9], [12, 9]) if paged else packed
    with trace_launches():
        out, lse, _ = flash_attn_varlen_func(
            q=case.q,
            k=case.k,
            v=case.v,
            cu_seqlens_q=case.cu_seqlens_q,
            cu_seqlens_k=case.cu_seqlens_k,
            max_seqlen_q=12,
            max_seqlen_k=40,
            block_table=case.pages.block_table if paged else None,
            return_attn_probs=True,
            **options,
        )
    for rows, keys in ((slice(0, 12), slice(0, 40)), (slice(12, 21), slice(40, 49))):
        expected = dense_attention(packed.q[rows], packed.k[keys], packed.v[keys], **options)
        torch.testing.assert_close((out[rows], lse[:, rows]), expected)


def cache_arguments(layout, k_cache, v_cache, owners):
    """Three contiguous sequences of 320 keys, of which the batch uses those at `owners`."""
    if layout == "contiguous":
        return {"k_cache": k_cache, "v_cache": v_cache}
    if layout == "cache_batch_idx":
        return {"k_cache": k_cache, "v_cache": v_cache, "cache_batch_idx": integers(*owners)}
    return {
        "k_cache": k_cache.view(60, 16, 2, 32),
        "v_cache": v_cache.view(60, 16, 2, 32),
        "block_table": integers(*range(60)).view(3, 20)[owners],
    }


@pytest.mark.parametrize("layout", ["contiguous", "cache_batch_idx", "paged"])
@pytest.mark.parametrize(("queries", "num_splits"), [(1, 0), (1, 3), (5, 0), (5, 2)])
def test_kvcache_appends_and_attends(layout, queries, num_splits):
    q = randn(2, queries, 4, 32)
    k = randn(2, queries, 2, 32)
    v = -k
    k_cache = randn(3, 320, 2, 32)
    v_cache = k_cache.flip(1)
    lengths = [14, 290]
    slopes = randn(2, 4).abs()
    owners = [0, 1] if layout == "contiguous" else [2, 0]
    expected_k = k_cache.clone()
    expected_v = v_cache.clone()
    options = {"causal": True, "window_size": (99, 0)}
    with trace_launches():
        out, lse = flash_attn_with_kvcache(
            q,
            **cache_arguments(layout, k_cache, v_cache, owners),
            k=k,
            v=v,
            cache_seqlens=integers(*lengths),
            alibi_slopes=slopes,
            num_splits=num_splits,
            return_softmax_lse=True,
            **options,
        )
    for seq, owner in enumerate(owners):
        start = lengths[seq]
        end = start + queries
        expected_k[owner, start:end] = k[seq]
        expected_v[owner, start:end] = v[seq]
        expected = dense_attention(
            q=q[seq],
            k=expected_k[owner, :end],
            v=expected_v[owner, :end],
            alibi_slopes=slopes[seq],
            **options,
        )
        torch.testing.assert_close((out[seq], lse[seq]), expected)
    assert torch.equal(k_cache, expected_k)
    assert torch.equal(v_cache, expected_v)


@pytest.mark.parametrize(("cache_seqlens", "length"), [(None, 20), (7, 7)])
def test_kvcache_lengths_as_none_or_an_integer(cache_seqlens, length):
    q = randn(1, 3, 2, 16)
    cache = randn(1, 20, 2, 16)
    out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=cache_seqlens)
    expected, _ = dense_attention(q[0], cache[0, :length], cache[0, :length])
    torch.testing.assert_close(out[0], expected)


def test_a_row_that_sees_no_key_follows_flash_attn():
    q = randn(1, 1, 2, 16)
    cache = randn(1, 20, 2, 16)
    out, lse = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=0, return_softmax_lse=True)
    assert not out.any()
    assert (lse == torch.inf).all()


@pytest.mark.parametrize("name", ["rotary_cos", "rotary_sin", "cache_leftpad"])
def test_an_argument_that_is_not_honoured_raises(name):
    x = randn(1, 4, 2, 16)
    with pytest.raises(ValueError, match=name):
        flash_attn_with_kvcache(x, x, x, **{name: x})


def test_dropout_raises():
    case = case_for("triton", "ragged_prefill", [4])
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_varlen_func(*case.arguments, max_seqlen_q=4, max_seqlen_k=4, dropout_p=0.1)
