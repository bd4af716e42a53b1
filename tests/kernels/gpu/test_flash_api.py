import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch

import batchline_kernels
from batchline_kernels.flash_api import flash_attn_varlen_func, flash_attn_with_kvcache
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, case_for


def dense_attention(q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, by_key=False):
    """Attend over one sequence by flash-attn's documented rule, without the package's reference.

    With `by_key`, ALiBi follows the key's index alone, as in flash-attn's causal kernel.
    """
    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, dim=1)
    v = v.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    position = torch.arange(len(k) - len(q), len(k), device=DEVICE)
    ahead = torch.arange(len(k), device=DEVICE) - position[:, None]
    if by_key:
        scores += alibi_slopes[:, None, None] * torch.arange(len(k), device=DEVICE)
    elif alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size
    if causal:
        right = 0
    if left >= 0:
        scores.masked_fill_(ahead < -left, -torch.inf)
    if right >= 0:
        scores.masked_fill_(ahead > right, -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), v)
    return out, scores.logsumexp(-1).nan_to_num(neginf=torch.inf)


def rotated(x, cos, sin, positions, interleaved):
    """Rotate one sequence, (tokens, heads, dim), a pair at a time as complex numbers."""
    result = x.clone()
    pairs = cos.shape[1]
    turns = torch.complex(cos.double(), sin.double())[list(positions)]
    for pair in range(pairs):
        elements = [2 * pair, 2 * pair + 1] if interleaved else [pair, pairs + pair]
        numbers = torch.view_as_complex(x[:, :, elements].double().contiguous())
        turned = numbers * turns[:, pair, None]
        result[:, :, elements] = torch.view_as_real(turned).to(x.dtype)
    return result


def rotary_tables(positions, size, dtype=torch.float32):
    angles = 3 * randn(positions, size // 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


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
    """Lay out three sequences of 320 keys, of which the batch uses those at `owners`."""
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


@pytest.mark.parametrize("window_size", [torch.tensor([4, 2]), np.array([4, 2]), [4, 2]])
def test_window_size_may_be_any_pair_of_integers(window_size):
    q = randn(1, 5, 2, 16)
    k = randn(1, 20, 1, 16)
    v = k.flip(1)
    expected, _ = dense_attention(q[0], k[0], v[0], window_size=(4, 2))
    cached = flash_attn_with_kvcache(q, k, v, window_size=window_size)
    packed = flash_attn_varlen_func(
        q=q[0],
        k=k[0],
        v=v[0],
        cu_seqlens_q=integers(0, 5),
        cu_seqlens_k=integers(0, 20),
        max_seqlen_q=5,
        max_seqlen_k=20,
        window_size=window_size,
    )
    torch.testing.assert_close(cached[0], expected)
    torch.testing.assert_close(packed, expected)


@pytest.mark.parametrize(
    ("options", "queries_advance"),
    [
        ({}, False),
        ({"causal": True}, True),
        ({"window_size": (31, -1)}, True),
        ({"window_size": (-1, 31)}, True),
        ({"window_size": (32, 32)}, False),  # as wide as the cache, so not a window
    ],
)
@pytest.mark.parametrize(("interleaved", "size"), [(True, 32), (False, 16)])
def test_rotary_positions(options, queries_advance, interleaved, size):
    q = randn(2, 4, 2, 32)
    k = randn(2, 3, 1, 32)
    v = k.flip(1)
    k_cache = randn(2, 32, 1, 32)
    v_cache = k_cache.flip(1)
    cos, sin = rotary_tables(32, size)
    lengths = [6, 25]
    expected = []
    for seq, start in enumerate(lengths):
        positions = range(start, start + 4) if queries_advance else [start] * 4
        queries = rotated(q[seq], cos, sin, positions, interleaved)
        new_keys = rotated(k[seq], cos, sin, range(start, start + 3), interleaved)
        keys = torch.cat([k_cache[seq, :start], new_keys])
        values = torch.cat([v_cache[seq, :start], v[seq]])
        expected.append(dense_attention(queries, keys, values, **options)[0])
    with trace_launches():
        out = flash_attn_with_kvcache(
            q,
            k_cache=k_cache,
            v_cache=v_cache,
            k=k,
            v=v,
            rotary_cos=cos,
            rotary_sin=sin,
            rotary_interleaved=interleaved,
            cache_seqlens=integers(*lengths),
            **options,
        )
    torch.testing.assert_close(out, torch.stack(expected))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_stores_keys_rounded_once_and_leaves_its_inputs_alone(interleaved):
    k = randn(1, 3, 1, 40).bfloat16()
    original = k.clone()
    k_cache = k.new_zeros(2, 4, 1, 40)
    cos, sin = rotary_tables(8, 32, torch.bfloat16)
    flash_attn_with_kvcache(
        q=k,
        k_cache=k_cache,
        v_cache=torch.zeros_like(k_cache),
        k=k,
        v=k,
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_interleaved=interleaved,
        cache_seqlens=4,
        block_table=integers(1, 0)[None],
    )
    assert torch.equal(k, original)
    assert torch.equal(k_cache[0, :3], rotated(k[0], cos, sin, [4, 5, 6], interleaved))


@pytest.mark.parametrize(
    ("queries", "num_splits", "options", "by_key"),
    [
        (1, 2, {"causal": True}, True),
        (3, 0, {"causal": True}, True),
        (3, 2, {"causal": True, "window_size": (20, -1)}, False),
        (3, 0, {"window_size": (20, 1)}, False),
    ],
)
def test_leftpad_with_batch_indices_appending_rotary_and_alibi(
    queries, num_splits, options, by_key
):
    q = randn(2, queries, 2, 16)
    k = randn(2, queries, 1, 16)
    v = -k
    k_cache = torch.full((3, 90, 1, 16), torch.nan, device=DEVICE)
    v_cache = k_cache.clone()
    cos, sin = rotary_tables(90, 16)
    slopes = randn(2, 2).abs() / 10
    owners = [2, 0]
    pads = [7, 13]
    lengths = [90 - queries, 13]  # up to the cache's last slot, and nothing but a pad
    k_cache[2, 7 : lengths[0]] = randn(lengths[0] - 7, 1, 16)
    v_cache[2, 7 : lengths[0]] = randn(lengths[0] - 7, 1, 16).flip(0)
    expected_k = k_cache.clone()
    expected_v = v_cache.clone()
    with trace_launches():
        out, lse = flash_attn_with_kvcache(
            q,
            k_cache=k_cache,
            v_cache=v_cache,
            k=k,
            v=v,
            rotary_cos=cos,
            rotary_sin=sin,
            cache_seqlens=integers(*lengths),
            cache_batch_idx=integers(*owners),
            cache_leftpad=integers(*pads),
            alibi_slopes=slopes,
            num_splits=num_splits,
            return_softmax_lse=True,
            **options,
        )
    for seq, owner in enumerate(owners):
        start = lengths[seq]
        end = start + queries
        expected_k[owner, start:end] = rotated(k[seq], cos, sin, range(start, end), True)
        expected_v[owner, start:end] = v[seq]
        expected = dense_attention(
            q=rotated(q[seq], cos, sin, range(start, end), True),
            k=expected_k[owner, pads[seq] : end],
            v=expected_v[owner, pads[seq] : end],
            alibi_slopes=slopes[seq],
            by_key=by_key,
            **options,
        )
        torch.testing.assert_close((out[seq], lse[seq]), expected)
    torch.testing.assert_close((k_cache, v_cache), (expected_k, expected_v), equal_nan=True)


STRIDED_CACHES = {
    "a slice": lambda: randn(2, 4, 30, 2, 16)[:, 1:, 3:23],
    "head by head": lambda: randn(2, 3, 2, 20, 16).transpose(2, 3),
    "token by token": lambda: randn(2, 20, 3, 2, 16).transpose(1, 2),
    "k beside v": lambda: randn(3, 20, 2, 2, 16).movedim(2, 0),
}


@pytest.mark.parametrize("layout", STRIDED_CACHES)
def test_leftpad_reads_a_strided_cache_in_place(layout, monkeypatch):
    q = randn(3, 1, 2, 16)
    k_cache, v_cache = STRIDED_CACHES[layout]()
    pads = [20, 0, 11]
    decode = batchline_kernels.paged_decode
    addresses = []

    def watched_decode(q, **arguments):
        addresses.extend(arguments[name].data_ptr() for name in ("k_cache", "v_cache"))
        return decode(q, **arguments)

    monkeypatch.setattr(batchline_kernels, "paged_decode", watched_decode)
    out = flash_attn_with_kvcache(q, k_cache, v_cache, cache_leftpad=integers(*pads))
    assert addresses == [k_cache.data_ptr(), v_cache.data_ptr()]
    for seq, pad in enumerate(pads):
        expected, _ = dense_attention(q[seq], k_cache[seq, pad:], v_cache[seq, pad:])
        torch.testing.assert_close(out[seq], expected)


def test_leftpad_refuses_a_cache_whose_slots_outnumber_the_block_ids():
    cache = torch.empty(2**16, 2**15 + 1, 1, 16, device="meta")
    leftpad = torch.empty(1, dtype=torch.int32, device="meta")
    with pytest.raises(ValueError, match="cache_leftpad cannot address"):
        flash_attn_with_kvcache(cache[:1, :1], cache, cache, cache_leftpad=leftpad)


def test_no_tensor_is_read_on_the_host(monkeypatch):
    """Meta tensors have no contents, so whatever would wait for a GPU raises."""

    def attention(q, *tensors, **options):
        return torch.empty_like(q), q.new_empty(q.shape[1], len(q))

    monkeypatch.setattr(batchline_kernels, "write_kv", lambda *tensors: None)
    monkeypatch.setattr(batchline_kernels, "chunked_prefill", attention)
    monkeypatch.setattr(batchline_kernels, "ragged_prefill", attention)
    x = torch.empty(2, 3, 4, 16, device="meta")
    cache = x.new_empty(2, 8, 4, 16)
    indices = x.new_empty(2, dtype=torch.int32)
    options = {"causal": True, "alibi_slopes": x.new_empty(4)}
    _, cached_lse = flash_attn_with_kvcache(
        x,
        k_cache=cache,
        v_cache=cache,
        k=x,
        v=x,
        rotary_cos=x.new_empty(8, 8),
        rotary_sin=x.new_empty(8, 8),
        cache_seqlens=indices,
        cache_batch_idx=indices,
        cache_leftpad=indices,
        return_softmax_lse=True,
        **options,
    )
    _, packed_lse, _ = flash_attn_varlen_func(
        q=x[0],
        k=x[0],
        v=x[0],
        cu_seqlens_q=indices,
        cu_seqlens_k=indices,
        max_seqlen_q=3,
        max_seqlen_k=3,
        return_attn_probs=True,
        **options,
    )
    assert cached_lse.shape == (2, 4, 3)
    assert packed_lse.shape == (4, 3)


# Masks over at most 20 keys, and whether flash-attn gives each to its causal kernel.
ALIBI_MASKS = [
    ({}, False),
    ({"causal": True}, True),
    ({"window_size": (-1, 0)}, True),
    ({"window_size": (-1, 1)}, False),
    ({"causal": True, "window_size": (19, 5)}, False),
    ({"causal": True, "window_size": (20, 5)}, True),
]


@pytest.mark.parametrize(("options", "by_key"), ALIBI_MASKS)
def test_varlen_lse_with_alibi(options, by_key):
    q = randn(9, 2, 16)
    k = randn(22, 1, 16)
    v = k.flip(0)
    slopes = randn(3, 2).abs() / 4
    query_offsets = [0, 4, 4, 9]  # the second has no query, and the third more queries than keys
    key_offsets = [0, 18, 20, 22]
    with trace_launches():
        out, lse, _ = flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=integers(*query_offsets),
            cu_seqlens_k=integers(*key_offsets),
            max_seqlen_q=5,
            max_seqlen_k=20,
            alibi_slopes=slopes,
            return_attn_probs=True,
            **options,
        )
    for seq, (start, end) in enumerate(pairwise(query_offsets)):
        keys = slice(key_offsets[seq], key_offsets[seq + 1])
        expected = dense_attention(
            q=q[start:end],
            k=k[keys],
            v=v[keys],
            alibi_slopes=slopes[seq],
            by_key=by_key,
            **options,
        )
        torch.testing.assert_close((out[start:end], lse[:, start:end]), expected)


@pytest.mark.parametrize(("options", "by_key"), ALIBI_MASKS)
def test_kvcache_lse_with_alibi(options, by_key):
    q = randn(1, 3, 2, 16)
    k = randn(1, 20, 1, 16)
    v = k.flip(1)
    slopes = randn(2).abs() / 4
    with trace_launches():
        out, lse = flash_attn_with_kvcache(
            q,
            k_cache=k,
            v_cache=v,
            cache_seqlens=12,
            alibi_slopes=slopes,
            return_softmax_lse=True,
            **options,
        )
    expected = dense_attention(
        q=q[0],
        k=k[0, :12],
        v=v[0, :12],
        alibi_slopes=slopes,
        by_key=by_key,
        **options,
    )
    torch.testing.assert_close((out[0], lse[0]), expected)


def rotary_arguments(positions, size, dtype=torch.float32):
    cos, sin = rotary_tables(positions, size, dtype)
    return {"rotary_cos": cos, "rotary_sin": sin}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window_size": 4}, "window_size must be two integers"),
        ({"window_size": (4, 0, 1)}, "window_size must be two integers"),
        ({"window_size": torch.tensor([4.0, 0.0])}, "window_size must be two integers"),
        ({"k": None, "v": None}, "need k and v"),
        ({"rotary_cos": None}, "rotary_cos must be a tensor"),
        ({"rotary_sin": None}, "rotary_sin must be a tensor"),
        ({"rotary_sin": randn(9, 8)}, "rotary_sin must have shape"),
        (rotary_arguments(8, 16, torch.float16), "rotary_cos must be torch.float32"),
        (rotary_arguments(8, 8), "rotates 8 elements"),
        (rotary_arguments(8, 32), "rotates 32 elements"),
        (rotary_arguments(7, 16), "has 7 positions"),
        ({"cache_leftpad": integers(0)}, "cache_leftpad must have shape"),
        ({"cache_leftpad": randn(2)}, "cache_leftpad must be torch.int32"),
        ({"block_table": integers(0, 1)[:, None]}, "cannot be used with block_table"),
        ({"v_cache": randn(2, 9, 1, 16)[:, :8]}, "laid out alike"),
    ],
)
def test_a_bad_argument_raises_before_the_cache_is_written(change, message):
    x = randn(2, 1, 1, 16)
    k_cache = x.new_zeros(2, 8, 1, 16)
    arguments = {
        "k_cache": k_cache,
        "v_cache": k_cache.clone(),
        "k": x,
        "v": x,
        "cache_seqlens": 3,
        "cache_leftpad": integers(1, 2),
        **rotary_arguments(8, 16),
    }
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(x, **(arguments | change))
    assert not k_cache.any()


def test_dropout_raises():
    case = case_for("triton", "ragged_prefill", [4])
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_varlen_func(*case.arguments, max_seqlen_q=4, max_seqlen_k=4, dropout_p=0.1)
