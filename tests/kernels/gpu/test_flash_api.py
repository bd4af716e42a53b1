import inspect

import pytest
import torch

from batchline_kernels.flash_api import flash_attn_varlen_func, flash_attn_with_kvcache
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, case_for


def dense_attention(q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None):
    """flash-attn's documented rule for one sequence, written without the package's reference."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    ahead = (
        torch.arange(len(k), device=DEVICE)
        - torch.arange(len(q), device=DEVICE)[:, None]
        - (len(k) - len(q))
    )
    left, right = window_size[0], 0 if causal else window_size[1]
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    scores.masked_fill_(
        ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0)), -torch.inf
    )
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
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p=0.0 softmax_scale=None "
        "causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None deterministic=False "
        "return_attn_probs=False block_table=None"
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
    q, k, v, cu_q, cu_k = case_for("triton", "ragged_prefill", [40, 9], [12, 9]).arguments
    _, k_cache, v_cache, table, _, _ = case_for(
        "triton", "chunked_prefill", [40, 9], [12, 9]
    ).arguments
    keys = {"k": k_cache, "v": v_cache, "block_table": table} if paged else {"k": k, "v": v}
    lengths = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": 12, "max_seqlen_k": 40}
    with trace_launches():
        out, lse, _ = flash_attn_varlen_func(
            q, **keys, **lengths, return_attn_probs=True, **options
        )
    for rows, context in ((slice(0, 12), slice(0, 40)), (slice(12, 21), slice(40, 49))):
        torch.testing.assert_close(
            (out[rows], lse[:, rows]), dense_attention(q[rows], k[context], v[context], **options)
        )


@pytest.mark.parametrize("layout", ["contiguous", "cache_batch_idx", "paged"])
@pytest.mark.parametrize(("queries", "num_splits"), [(1, 0), (1, 3), (5, 0), (5, 2)])
def test_kvcache_appends_and_attends(layout, queries, num_splits):
    q, k, v = randn(2, queries, 4, 32), randn(2, queries, 2, 32), -randn(2, queries, 2, 32)
    k_cache, v_cache, lengths, slopes = (
        randn(3, 320, 2, 32),
        randn(3, 320, 2, 32).flip(1),
        (14, 290),
        randn(2, 4).abs(),
    )
    owners, arguments = (
        (0, 1) if layout == "contiguous" else (2, 0),
        {"k_cache": k_cache, "v_cache": v_cache},
    )
    if layout == "cache_batch_idx":
        arguments["cache_batch_idx"] = integers(*owners)
    if layout == "paged":
        arguments = {name: cache.view(60, 16, 2, 32) for name, cache in arguments.items()}
        arguments["block_table"] = integers(*range(60)).view(3, 20)[list(owners)]
    after = [k_cache.clone(), v_cache.clone()]
    options = {"causal": True, "window_size": (99, 0)}
    with trace_launches():
        out, lse = flash_attn_with_kvcache(
            q,
            **arguments,
            k=k,
            v=v,
            cache_seqlens=integers(*lengths),
            alibi_slopes=slopes,
            num_splits=num_splits,
            return_softmax_lse=True,
            **options,
        )
    for seq, (owner, length) in enumerate(zip(owners, lengths, strict=True)):
        for cache, new in zip(after, (k, v), strict=True):
            cache[owner, length : length + queries] = new[seq]
        context = (cache[owner, : length + queries] for cache in after)
        torch.testing.assert_close(
            (out[seq], lse[seq]),
            dense_attention(q[seq], *context, alibi_slopes=slopes[seq], **options),
        )
    assert torch.equal(k_cache, after[0]) and torch.equal(v_cache, after[1])


@pytest.mark.parametrize(("cache_seqlens", "length"), [(None, 20), (7, 7)])
def test_kvcache_lengths_as_none_or_an_integer(cache_seqlens, length):
    q, cache = randn(1, 3, 2, 16), randn(1, 20, 2, 16)
    out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=cache_seqlens)
    torch.testing.assert_close(
        out[0], dense_attention(q[0], cache[0, :length], cache[0, :length])[0]
    )


def test_a_row_that_sees_no_key_follows_flash_attn():
    cache = randn(1, 20, 2, 16)
    out, lse = flash_attn_with_kvcache(
        randn(1, 1, 2, 16), cache, cache, cache_seqlens=0, return_softmax_lse=True
    )
    assert not out.any() and (lse == torch.inf).all()


@pytest.mark.parametrize("name", ["rotary_cos", "rotary_sin", "cache_leftpad", "dropout_p"])
def test_an_argument_that_is_not_honoured_raises(name):
    x = randn(1, 4, 2, 16)
    with pytest.raises(ValueError, match=name):
        if name == "dropout_p":
            flash_attn_varlen_func(x[0], x[0], x[0], integers(0, 4), integers(0, 4), 4, 4, 0.1)
        else:
            flash_attn_with_kvcache(x, x, x, **{name: x})
