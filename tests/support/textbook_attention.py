"""Attention from its definition, a query at a time in float64, with none of the package's code."""

import math

import torch


def keys_of(case, seq=0):
    """An index of a sequence's keys, in order, into the case's K and V."""
    position = torch.arange(case.kv_lens[seq])
    if case.pages is None:
        return (sum(case.kv_lens[:seq]) + position,)
    block_size = case.k.shape[1]
    blocks = case.pages.block_table[seq].cpu().long()
    return blocks[position // block_size], position % block_size


def textbook_attention(case):
    """The output, (tokens, heads, dim), and the LSE, (heads, tokens), on the CPU."""
    queries = case.q.cpu().double()
    tokens, heads, _ = queries.shape
    out = queries.new_zeros(tokens, heads, case.v.shape[-1])
    lse = queries.new_zeros(heads, tokens)
    token = 0
    for seq, (q_len, kv_len) in enumerate(zip(case.q_lens, case.kv_lens, strict=True)):
        k = _read(case, seq, case.k, case.options.get("k_scale"))
        v = _read(case, seq, case.v, case.options.get("v_scale"))
        parents = case.options.get("parents")
        if parents is not None:
            parents = parents[token : token + q_len].tolist()
        for own in range(q_len):
            keys, position = _history(own, parents, kv_len - q_len)
            out[token], lse[:, token] = _attend(
                queries[token], k[keys], v[keys], seq, position, case.options
            )
            token += 1
    return out, lse


def _history(own, parents, cached):
    """A token's sequence, and its place there. In a tree, that is as if only its path were sent."""
    if parents is None:
        return slice(None), cached + own
    path = []
    while own != -1:
        path.insert(0, cached + own)
        own = parents[own]
    keys = [key for key in [*range(cached), *path] if key >= 0]
    return torch.tensor(keys, dtype=torch.long), len(keys) - 1


def _read(case, seq, stored, scales):
    """(keys, query heads, dim)"""
    index = keys_of(case, seq)
    rows = stored[index].cpu().double()
    if scales is not None:
        rows = rows * scales[index].cpu()[..., None]
    return rows.repeat_interleave(case.q.shape[1] // rows.shape[1], dim=1)


def _attend(query, k, v, seq, position, options):
    lookahead = 0 if options.get("causal", True) else options.get("lookahead")
    last = math.inf if lookahead is None else position + lookahead
    first = position + 1 - (options.get("window") or math.inf)
    seen = torch.tensor([key for key in range(len(k)) if first <= key <= last], dtype=torch.long)

    scale = options.get("scale") or 1 / math.sqrt(query.shape[1])
    scores = (k[seen] * query).sum(-1) * scale  # (keys, heads)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = slopes[seq] if slopes.ndim == 2 else slopes
        scores = scores - slopes.cpu().double() * (position - seen).abs()[:, None]

    lse = scores.logsumexp(0)
    if (sinks := options.get("sinks")) is not None:
        lse = torch.logaddexp(lse, sinks.cpu().double())
    weights = (scores - lse).exp()
    return (weights[..., None] * v[seen]).sum(0), lse
