"""The loop that all three kernels run: one tile of queries over a range of keys.

`attend` cuts the range into a middle that every row sees, and edges that need a mask. `_fold` adds
each part to a running `Softmax`. There is one divide, at the end.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import find_keys, load_keys
from batchline_kernels.gpu.casts import dot, narrow
from batchline_kernels.gpu.records import Softmax
from batchline_kernels.gpu.scores import LOG2_E, cap_and_bias, hide_unseen, visible_keys


@triton.jit
def attend(queries, context, scoring, start, end, has_sink, S: tl.constexpr):
    """`Queries` over keys [start, end) of a `Context`: output [ROWS, PADDED_DIM] and LSE [ROWS]."""
    largest = tl.full((S.ROWS,), float("-inf"), tl.float32)
    if scoring.sinks is not None:  # a sink is a first key of weight exp2(0) = 1 and value zero
        sink = tl.load(scoring.sinks + queries.head) * LOG2_E
        largest = tl.where(has_sink, sink, largest)
    slope = None
    if scoring.slopes is not None:
        slopes = scoring.slopes + queries.seq * scoring.slopes_stride
        slope = tl.load(slopes + queries.head) / scoring.scale  # [ROWS]
    state = Softmax(
        weighted=tl.full((S.ROWS, S.PADDED_DIM), 0.0, tl.float32),
        largest=largest,
        total=tl.full((S.ROWS,), 1.0, tl.float32),  # without a sink, the first key rescales it to 0
    )

    # Some row sees each key in [any_start, any_end); every row sees those in [all_start, all_end).
    any_start, all_end = visible_keys(queries.first_position, start, end, scoring)
    all_start, any_end = visible_keys(queries.last_position, start, end, scoring)

    # The window's edge.
    clear_start = any_start
    if scoring.window is not None:
        edge_tiles = tl.cdiv(all_start - any_start, S.KEYS)
        clear_start = tl.minimum(any_start + edge_tiles * S.KEYS, any_end)
        state = _fold(
            state,
            queries=queries,
            context=context,
            scoring=scoring,
            slope=slope,
            start=any_start,
            stop=clear_start,
            end=any_end,
            MASKED=True,
            S=S,
        )

    # Whole tiles that every row sees.
    clear_tiles = tl.maximum(all_end - clear_start, 0) // S.KEYS
    clear_end = clear_start + clear_tiles * S.KEYS
    state = _fold(
        state,
        queries=queries,
        context=context,
        scoring=scoring,
        slope=slope,
        start=clear_start,
        stop=clear_end,
        end=any_end,
        MASKED=False,
        S=S,
    )

    # The diagonal, and the last partial tile.
    state = _fold(
        state,
        queries=queries,
        context=context,
        scoring=scoring,
        slope=slope,
        start=clear_end,
        stop=any_end,
        end=any_end,
        MASKED=True,
        S=S,
    )

    # A row that saw nothing gives zeros and an LSE of -inf.
    total = tl.where(state.total == 0, 1.0, state.total)
    attended = state.weighted / total[:, None]
    log_sum = (state.largest + tl.log2(total)) / LOG2_E
    return attended, log_sum


@triton.jit
def _fold(
    state,
    queries,
    context,
    scoring,
    slope,
    start,
    stop,
    end,
    MASKED: tl.constexpr,
    S: tl.constexpr,
):
    """Add the key tiles that begin in [start, stop) to the state. No key from `end` on is read."""
    # Much of a prefill's diagonal tile is masked, and narrower tiles there waste less of it.
    HALVED: tl.constexpr = MASKED and S.ROWS > 16 and S.KEYS > 32
    KEYS: tl.constexpr = S.KEYS // 2 if HALVED else S.KEYS
    DTYPE: tl.constexpr = queries.vectors.dtype

    weighted, largest, total = state
    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)  # [KEYS]
        live = key < end if MASKED else None
        block, token = find_keys(context.origin, key, live, S)
        keys = load_keys(  # [KEYS, PADDED_DIM]
            context.k,
            block=block,
            token=token,
            kv_head=context.kv_head,
            live=live,
            dtype=DTYPE,
            S=S,
        )
        scores = dot(queries.vectors, tl.trans(keys), accumulator=None)  # [ROWS, KEYS]

        # This takes scores to log2 units. It is applied last, where it fuses with the subtraction.
        unit = scoring.scale * LOG2_E
        scores = cap_and_bias(scores, queries.position, key, slope, scoring)
        if MASKED:
            scores = hide_unseen(
                scores,
                position=queries.position,
                key=key,
                start=start,
                end=end,
                scoring=scoring,
            )

        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * unit)  # [ROWS]
        shift = new_largest
        if MASKED:  # a row that has seen no key yet would compute -inf - -inf
            shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        weights = tl.exp2(scores * unit - shift[:, None])  # [ROWS, KEYS]
        rescale = tl.exp2(largest - shift)  # [ROWS]

        values = load_keys(  # [KEYS, PADDED_DIM]
            context.v,
            block=block,
            token=token,
            kv_head=context.kv_head,
            live=live,
            dtype=DTYPE,
            S=S,
        )
        weighted = dot(narrow(weights, DTYPE), values, accumulator=weighted * rescale[:, None])
        total = total * rescale + tl.sum(weights, axis=1)
        largest = new_largest
    return Softmax(weighted, largest, total)
