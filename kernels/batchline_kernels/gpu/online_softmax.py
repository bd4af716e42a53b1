"""The loop that all three kernels run: one tile of queries over a range of keys.

`attend` cuts the range into a middle that every row sees, and edges that need a mask. `_fold` adds
each part to a running `Softmax`. There is one divide, at the end. Every tile of keys begins on a
multiple of its width, which keeps its addresses cheap.
"""

import triton
import triton.language as tl

from batchline_kernels.gpu.casts import dot, narrow, widen
from batchline_kernels.gpu.key_tiles import find_keys, load_keys, load_scales
from batchline_kernels.gpu.records import Softmax
from batchline_kernels.gpu.scores import LOG2_E, cap_and_bias, hide_unseen, visible_keys
from batchline_kernels.gpu.trees import hide_unrelated, key_positions

# A quantised V's scale goes into the weights. This lifts them clear of float16's subnormals, and
# cannot overflow, since a scale is at most 1/127 of a float16.
WEIGHT_LIFT = tl.constexpr(64.0)


@triton.jit
def attend(queries, context, scoring, start, end, has_sink, S: tl.constexpr):
    """`Queries` over keys [start, end) of a `Context`: output [ROWS, PADDED_DIM] and LSE [ROWS].

    Without a window, `start` must be a multiple of KEYS.
    """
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

    # Every row sees the keys in [all_start, all_end).
    all_start, _ = visible_keys(queries.last_position, start, end, scoring)
    _, all_end = visible_keys(queries.first_position, start, end, scoring)
    if queries.lineage is not None:
        all_end = tl.minimum(all_end, queries.lineage.stem_end)

    # The window's edge.
    clear_start = start
    if scoring.window is not None:
        clear_start = tl.cdiv(all_start, S.KEYS) * S.KEYS
        state = _fold(
            state,
            queries=queries,
            context=context,
            scoring=scoring,
            slope=slope,
            start=start,
            stop=tl.minimum(clear_start, end),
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
        stop=end,
        MASKED=True,
        S=S,
    )

    # A row that saw nothing gives zeros and an LSE of -inf.
    total = tl.where(state.total == 0, 1.0, state.total)
    attended = state.weighted / total[:, None]
    if context.v.scales is not None:
        attended *= 1 / WEIGHT_LIFT
    log_sum = (state.largest + tl.log2(total)) / LOG2_E
    return attended, log_sum


@triton.jit
def _fold(
    state, queries, context, scoring, slope, start, stop, MASKED: tl.constexpr, S: tl.constexpr
):
    """Add keys [start, stop) to the state. No other key is read."""
    KEYS: tl.constexpr = S.EDGE_KEYS if MASKED else S.KEYS
    DTYPE: tl.constexpr = queries.vectors.dtype
    HAS_LEFT_EDGE: tl.constexpr = MASKED and scoring.window is not None
    IN_TREE: tl.constexpr = MASKED and queries.lineage is not None
    # This takes scores to log2 units. It is applied last, where it fuses with the subtraction.
    # Launches ask for that with `enable_fp_fusion`, which is off by default from Triton 3.10.
    unit = scoring.scale * LOG2_E

    # A decode's warps each have some of a row's keys, and must wait for each other to sum them. So
    # it keeps a sum for each column, and adds those up once, after the loop.
    BY_COLUMN: tl.constexpr = S.ROWS == 16

    weighted, largest, total = state
    if BY_COLUMN:
        total = tl.where(tl.arange(0, KEYS) == 0, total[:, None], 0.0)  # [ROWS, KEYS]
    for first_key in range(start // KEYS * KEYS if HAS_LEFT_EDGE else start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)  # [KEYS]
        live = key < stop if MASKED else None
        if HAS_LEFT_EDGE:
            live &= key >= start
        place = find_keys(context.origin, first_key, live, KEYS, S)

        keys = load_keys(context.k, place, context.kv_head, live, S)  # [KEYS, PADDED_DIM]
        scores = dot(queries.vectors, tl.trans(widen(keys, DTYPE)), None)  # [ROWS, KEYS]
        if context.k.scales is not None:  # one product for each score, not for each element of K
            scores *= load_scales(context.k, place, context.kv_head, live, S)[None, :]
        key_position = key_positions(queries.lineage, key, live) if IN_TREE else key
        scores = cap_and_bias(scores, queries.position, key_position, slope, scoring)
        if IN_TREE:
            scores = hide_unrelated(
                scores, queries.lineage, queries.position, key, key_position, live, scoring
            )
        elif MASKED:
            scores = hide_unseen(scores, queries.position, key, start, stop, scoring)

        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * unit)  # [ROWS]
        shift = new_largest
        if MASKED:  # a row that has seen no key yet would compute -inf - -inf
            shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        weights = tl.exp2(scores * unit - shift[:, None])  # [ROWS, KEYS]
        rescale = tl.exp2(largest - shift)  # [ROWS]
        if BY_COLUMN:
            total = total * rescale[:, None] + weights
        else:
            total = total * rescale + tl.sum(weights, axis=1)
        largest = new_largest

        values = load_keys(context.v, place, context.kv_head, live, S)  # [KEYS, PADDED_DIM]
        if context.v.scales is not None:
            scales = load_scales(context.v, place, context.kv_head, live, S)
            weights *= scales[None, :] * WEIGHT_LIFT
        weighted = dot(narrow(weights, DTYPE), widen(values, DTYPE), weighted * rescale[:, None])
    return Softmax(weighted, largest, tl.sum(total, axis=1) if BY_COLUMN else total)
