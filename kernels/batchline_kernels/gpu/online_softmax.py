"""The loop that all three kernels run: one tile of queries over a range of keys.

The state of each row is its largest score so far (in log2 units), the sum of exp2(score - largest), and
the sum of values weighted the same way. All three are float32, and there is one divide, at the end.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import (
    find_keys,
    load_keys,
    load_vectors,
    locate,
    store_output,
    unpack_rows,
)
from batchline_kernels.gpu.casts import dot, narrow

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def visible_keys(position, start, end, scoring):
    """The part of keys [start, end) that a query at `position` sees. This is the only mask rule."""
    if scoring.window is not None:
        start = tl.maximum(start, position + 1 - scoring.window)
    if scoring.lookahead is not None:
        end = tl.minimum(end, position + 1 + scoring.lookahead)
    return start, end


@triton.jit
def _tanh(x):
    # exp(-2|x|) cannot overflow. Near zero 1 - decay cancels, so the Taylor series takes over.
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = tl.where(x < 0, -1.0, 1.0) * (1 - decay) / (1 + decay)
    square = x * x
    near = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return tl.where(square < 0.09, near, far)


@triton.jit
def _fold(state, rows, context, scoring, start, stop, end, MASKED: tl.constexpr, S: tl.constexpr):
    """Fold the key tiles that begin in [start, stop) into the state. No key from `end` on is read."""
    weighted, largest, total = state
    queries, position, slope = rows
    k, v, origin, kv_head = context
    # Much of a prefill's diagonal tile is masked, and narrower tiles there waste less of it.
    KEYS: tl.constexpr = S.KEYS // 2 if MASKED and S.ROWS > 16 and S.KEYS > 32 else S.KEYS
    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        live = key < end if MASKED else None
        block, token = find_keys(origin, key, live, S)
        keys = load_keys(k, block, token, kv_head, live, queries.dtype, S)
        scores = dot(queries, tl.trans(keys), None)  # (ROWS, KEYS)

        # `unit` takes scores to log2 units. It is applied last, where it fuses with the subtraction.
        unit = scoring.scale * LOG2_E
        if scoring.softcap is not None:
            scores = _tanh(scores * (scoring.scale / scoring.softcap)) * (
                scoring.softcap / scoring.scale
            )
        if scoring.slopes is not None:
            scores -= slope[:, None] * tl.abs(position[:, None] - key[None, :])
        if MASKED:
            first_seen, past_seen = visible_keys(position[:, None], start, end, scoring)
            seen = key[None, :] < past_seen
            if scoring.window is not None:
                seen &= key[None, :] >= first_seen
            scores = tl.where(seen, scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1) * unit)
        # A row that has seen no key yet would compute -inf - -inf.
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest) if MASKED else new_largest
        weights = tl.exp2(scores * unit - shift[:, None])
        rescale = tl.exp2(largest - shift)
        values = load_keys(v, block, token, kv_head, live, queries.dtype, S)
        weighted = dot(narrow(weights, values.dtype), values, weighted * rescale[:, None])
        total = total * rescale + tl.sum(weights, 1)
        largest = new_largest
    return weighted, largest, total


@triton.jit
def attend(
    queries,
    seq,
    head,
    position,
    first,
    last,
    context,
    start,
    end,
    scoring,
    has_sink,
    S: tl.constexpr,
):
    """Attention of rows at `position` (from `first` to `last`) over keys [start, end): output and LSE."""
    largest = tl.full((S.ROWS,), float("-inf"), tl.float32)
    if scoring.sinks is not None:  # a sink is a first key of weight exp2(0) = 1 and value zero
        largest = tl.where(has_sink, tl.load(scoring.sinks + head) * LOG2_E, largest)
    slope = largest  # unused without ALiBi
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + seq * scoring.slopes_stride + head) / scoring.scale
    state = (
        tl.full((S.ROWS, S.PADDED_DIM), 0.0, tl.float32),
        largest,
        tl.full((S.ROWS,), 1.0, tl.float32),
    )
    rows = (queries, position, slope)

    # Some row sees each key in [any_start, any_end); every row sees those in [all_start, all_end).
    any_start, all_end = visible_keys(first, start, end, scoring)
    all_start, any_end = visible_keys(last, start, end, scoring)
    clear_start = any_start
    if scoring.window is not None:
        clear_start = tl.minimum(
            any_start + tl.cdiv(all_start - any_start, S.KEYS) * S.KEYS, any_end
        )
        state = _fold(state, rows, context, scoring, any_start, clear_start, any_end, True, S)
    clear_end = clear_start + tl.maximum(all_end - clear_start, 0) // S.KEYS * S.KEYS
    state = _fold(state, rows, context, scoring, clear_start, clear_end, any_end, False, S)
    weighted, largest, total = _fold(
        state, rows, context, scoring, clear_end, any_end, any_end, True, S
    )

    total = tl.where(
        total == 0, 1.0, total
    )  # a row that saw nothing gives zeros and an LSE of -inf
    return weighted / total[:, None], (largest + tl.log2(total)) / LOG2_E


@triton.jit
def attend_prefill_tile(
    q, out, lse, cu_seqlens_q, seq, first_row, context, kv_len, scoring, S: tl.constexpr
):
    """One tile of a sequence's queries, whose last token lines up with the last of its `kv_len` keys."""
    q_start = tl.load(cu_seqlens_q + seq)
    q_len = tl.load(cu_seqlens_q + seq + 1) - q_start
    if first_row < q_len * S.GROUP:  # otherwise this is one of the grid's surplus programs
        token, head = unpack_rows(first_row, context[3], S)
        live = token < q_len
        queries = load_vectors(locate(q, None, q_start + token, head), live, S)
        before = kv_len - q_len
        first = before + first_row // S.GROUP
        last = tl.minimum(before + (first_row + S.ROWS - 1) // S.GROUP, kv_len - 1)
        values, log_sum = attend(
            queries,
            seq,
            head,
            before + token,
            first,
            last,
            context,
            kv_len * 0,
            kv_len,
            scoring,
            True,
            S,
        )
        store_output(out, lse, q_start + token, head, live, values, log_sum, S)
